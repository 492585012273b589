cmake_minimum_required(VERSION 3.18)
project(roton VERSION 0.1.0 DESCRIPTION "An LLM inference engine and server for coding agents" LANGUAGES C)

option(ROTON_CUDA "Build the CUDA back end when nvcc is found" ON)
option(ROTON_VULKAN "Build the Vulkan back end when its headers and glslc are found" ON)
option(ROTON_TESTS "Build the unit tests (needs cmocka) and the benchmarks" OFF)
option(ROTON_FUZZ "Build the fuzz targets (needs clang); scripts/fuzz runs them" OFF)
option(ROTON_POSIX "Use the POSIX counterparts of Linux's own calls, as macOS does" OFF)
option(ROTON_WERROR "Treat warnings as errors" OFF)
set(ROTON_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2") # assertions stay on
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON) # the program and the shared library are linked from the same objects
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Exactness needs every rounding to be the one in the source, so the compiler may not fuse a multiply and an add.
set(c_flags -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -ffp-contract=off -fno-math-errno)
if(APPLE)
  add_compile_definitions(_DARWIN_C_SOURCE st_mtim=st_mtimespec st_ctim=st_ctimespec) # its names for POSIX's
else()
  list(APPEND c_flags -fno-semantic-interposition) # no name of ours can be replaced at run time, so any may be inlined
endif()
if(ROTON_WERROR)
  list(APPEND c_flags -Werror)
endif()
if(ROTON_SANITIZE)
  list(APPEND c_flags -g -fsanitize=${ROTON_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${ROTON_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")

include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Vulkan.cmake)

add_library(roton_core STATIC)
target_include_directories(roton_core PUBLIC src)
target_compile_definitions(roton_core PUBLIC _GNU_SOURCE ROTON_VERSION="${PROJECT_VERSION}")
target_link_libraries(roton_core PUBLIC roton_dependencies)

foreach(part base backend runtime weights model image vision tokenizer hub cache engine check chat constraint loader api server cli
        library)
  add_subdirectory(src/${part})
endforeach()
include(cmake/Packaging.cmake)

if(ROTON_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
if(ROTON_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
