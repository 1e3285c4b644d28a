cmake_minimum_required(VERSION 3.24)
project(vadfast LANGUAGES CXX)

option(VADFAST_CUDA "Build the CUDA module" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include_directories(csrc)

add_subdirectory(csrc/cpu)
if(VADFAST_CUDA)
  enable_language(CUDA)
  add_subdirectory(csrc/cuda)
endif()
