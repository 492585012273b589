# Finds nvcc, and turns ROTON_CUDA_ARCHITECTURES into its flags.
set(ROTON_CUDA_ARCHITECTURES "80;90" CACHE STRING
    "Compute capabilities to compile for. Later cards compile the first one's PTX when Roton first starts")

if(ROTON_CUDA AND NOT CMAKE_CUDA_COMPILER)
  find_program(nvcc_program nvcc HINTS $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin /opt/cuda/bin)
  if(nvcc_program)
    set(CMAKE_CUDA_COMPILER ${nvcc_program})
  endif()
endif()
if(NOT ROTON_CUDA OR NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "")
  message(STATUS "Building without CUDA")
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES 80) # for CMake's own trial compilation
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.2)
  message(WARNING "Building without CUDA: nvcc is ${CMAKE_CUDA_COMPILER_VERSION}, and Roton needs 12.2 or later")
  set(CMAKE_CUDA_COMPILER "")
  return()
endif()
find_package(CUDAToolkit REQUIRED)

list(GET ROTON_CUDA_ARCHITECTURES 0 oldest)
set(ROTON_CUDA_TARGETS -gencode=arch=compute_${oldest},code=compute_${oldest})
set(ROTON_HOPPER_KERNELS 0)
foreach(architecture ${ROTON_CUDA_ARCHITECTURES})
  if(architecture STREQUAL 90)
    set(architecture 90a) # with wgmma
    set(ROTON_HOPPER_KERNELS 1)
  endif()
  list(APPEND ROTON_CUDA_TARGETS -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
