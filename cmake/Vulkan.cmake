# Finds Vulkan's headers and a shader compiler. Nothing is linked, since the loader is opened at run time.
set(ROTON_HAS_VULKAN OFF)
if(ROTON_VULKAN)
  find_path(ROTON_VULKAN_INCLUDE_DIR vulkan/vulkan_core.h HINTS $ENV{VULKAN_SDK}/include)
  find_program(ROTON_GLSLC glslc HINTS $ENV{VULKAN_SDK}/bin)
endif()
if(NOT ROTON_VULKAN OR NOT ROTON_VULKAN_INCLUDE_DIR OR NOT ROTON_GLSLC)
  message(STATUS "Building without Vulkan")
  return()
endif()

# The newest name that the back end cannot do without.
file(STRINGS ${ROTON_VULKAN_INCLUDE_DIR}/vulkan/vulkan_core.h recent REGEX "define VK_KHR_portability_enumeration")
if(NOT recent)
  message(WARNING "Building without Vulkan: Roton needs its headers of version 1.3.208 or later")
  return()
endif()

set(ROTON_HAS_VULKAN ON)
if(APPLE) # dlopen does not search Homebrew's folder by itself
  list(APPEND CMAKE_BUILD_RPATH ${ROTON_VULKAN_INCLUDE_DIR}/../lib)
  list(APPEND CMAKE_INSTALL_RPATH ${ROTON_VULKAN_INCLUDE_DIR}/../lib)
endif()

# Debian 12's headers and compiler are older than cooperative matrices.
file(STRINGS ${ROTON_VULKAN_INCLUDE_DIR}/vulkan/vulkan_core.h has_names REGEX "define VK_KHR_cooperative_matrix")
file(WRITE ${PROJECT_BINARY_DIR}/matrices.comp
  "#version 450\n#extension GL_KHR_cooperative_matrix : require\nvoid main() {}\n")
execute_process(COMMAND ${ROTON_GLSLC} --target-env=vulkan1.2 -o matrices.spv matrices.comp
  WORKING_DIRECTORY ${PROJECT_BINARY_DIR} RESULT_VARIABLE refused ERROR_QUIET)
if(has_names AND NOT refused)
  set(ROTON_HAS_VULKAN_MATRICES ON)
else()
  message(STATUS "Building Vulkan without cooperative matrices, which need a newer glslc and newer headers")
endif()

target_link_libraries(roton_dependencies INTERFACE ${CMAKE_DL_LIBS})
