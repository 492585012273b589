# Finds each library by its header, and names the packages that are missing.
add_library(roton_dependencies INTERFACE)
set(missing_packages "")

macro(roton_require header library package)
  find_path(${library}_INCLUDE_DIR ${header})
  find_library(${library}_LIBRARY ${library})
  if(${library}_INCLUDE_DIR AND ${library}_LIBRARY)
    target_include_directories(roton_dependencies SYSTEM INTERFACE ${${library}_INCLUDE_DIR})
    target_link_libraries(roton_dependencies INTERFACE ${${library}_LIBRARY})
  else()
    string(APPEND missing_packages " ${package}")
  endif()
endmacro()

roton_require(event2/http.h event libevent-dev)
roton_require(json-c/json.h json-c libjson-c-dev)
roton_require(pcre2.h pcre2-8 libpcre2-dev)
roton_require(utf8proc.h utf8proc libutf8proc-dev)
roton_require(xxhash.h xxhash libxxhash-dev)
roton_require(openssl/evp.h crypto libssl-dev)
roton_require(curl/curl.h curl libcurl4-openssl-dev)

if(missing_packages)
  message(FATAL_ERROR "Libraries are missing. On Debian or Ubuntu: apt-get install${missing_packages}")
endif()

find_package(Threads REQUIRED)
target_link_libraries(roton_dependencies INTERFACE Threads::Threads m)
