cmake_minimum_required(VERSION 3.24)
project(fastsde LANGUAGES CXX)

option(FASTSDE_WERROR "Treat warnings as errors" OFF)
option(FASTSDE_SANITIZE "Build the CPU engine with AddressSanitizer and UBSan" OFF)
set(FASTSDE_CUDA AUTO CACHE STRING "Build the CUDA engine: ON, OFF, or AUTO (if nvcc works)")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

set(FASTSDE_WARNINGS -Wall -Wextra)
if(FASTSDE_WERROR)
  list(APPEND FASTSDE_WARNINGS -Werror)
endif()
include_directories(csrc)

add_subdirectory(csrc/cpu)

if(FASTSDE_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(FASTSDE_CUDA AND (CMAKE_CUDA_COMPILER OR NOT FASTSDE_CUDA STREQUAL "AUTO"))
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Machine code for both, and sm_90's PTX for later cards.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  # An old toolkit that happens to be on PATH must not fail the installation.
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner ERROR_QUIET)
  if(FASTSDE_CUDA STREQUAL "AUTO" AND nvcc_banner MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 LESS 12)
    message(WARNING "The CUDA engine needs CUDA 12 or later, so it is left out.")
  else()
    enable_language(CUDA)
    add_subdirectory(csrc/cuda)
  endif()
endif()
