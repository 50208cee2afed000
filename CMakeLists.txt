cmake_minimum_required(VERSION 3.24)
project(fastsde LANGUAGES CXX)

option(FASTSDE_WERROR "Treat warnings as errors" OFF)
option(FASTSDE_SANITIZE "Build the CPU engine with AddressSanitizer and UBSan" OFF)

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
