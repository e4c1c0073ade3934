# find_package(rockgen CONFIG REQUIRED) defines:
#
#   rockgen_add_program(<target> ARCH <arch> [GRAPH <file>] [FLAGS <flag>...] [NAME <identifier>])
#
# It adds a static library that holds the program's kernels, and whose users include <rockgen/NAME.h>.
# ARCH defaults to ROCKGEN_ARCH, and NAME to the target's name. GRAPH is MLIR, ONNX or a saved program.

if(CMAKE_VERSION VERSION_LESS 3.20)
  set(rockgen_FOUND FALSE)
  set(rockgen_NOT_FOUND_MESSAGE "rockgen needs CMake 3.20 or later")
  return()
endif()

# pip installs this file in PREFIX/share/cmake/rockgen and in PREFIX/lib/pythonX.Y/site-packages/rockgen/cmake.
find_program(ROCKGEN_AOT rockgen-aot NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
  HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../bin" "${CMAKE_CURRENT_LIST_DIR}/../../../../../bin"
  DOC "The rockgen-aot command")
find_program(ROCKGEN_AOT rockgen-aot NO_CMAKE_FIND_ROOT_PATH)
if(NOT ROCKGEN_AOT)
  set(rockgen_FOUND FALSE)
  set(rockgen_NOT_FOUND_MESSAGE "the rockgen-aot command was not found; put it on PATH, or set ROCKGEN_AOT")
  return()
endif()

cmake_policy(PUSH)
cmake_policy(VERSION 3.20)

function(rockgen_add_program target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "ARCH;GRAPH;NAME" "FLAGS")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "rockgen_add_program(${target}): unknown arguments: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  if(NOT DEFINED arg_ARCH)
    set(arg_ARCH "${ROCKGEN_ARCH}")
  endif()
  if(arg_ARCH STREQUAL "")
    message(FATAL_ERROR "rockgen_add_program(${target}): give ARCH, such as gfx942 or sm_90a, or set ROCKGEN_ARCH")
  endif()
  if(NOT DEFINED arg_GRAPH AND NOT DEFINED arg_FLAGS)
    message(FATAL_ERROR "rockgen_add_program(${target}): give GRAPH or FLAGS")
  endif()
  if(NOT DEFINED arg_NAME)
    string(MAKE_C_IDENTIFIER "${target}" arg_NAME)
  elseif(NOT arg_NAME MATCHES "^[A-Za-z_][A-Za-z0-9_]*$")
    message(FATAL_ERROR "rockgen_add_program(${target}): NAME must be a C identifier, got '${arg_NAME}'")
  endif()

  # One quoted string of flags works too, as it would in a shell.
  list(LENGTH arg_FLAGS count)
  if(count EQUAL 1)
    separate_arguments(arg_FLAGS UNIX_COMMAND "${arg_FLAGS}")
  endif()
  if(arg_FLAGS MATCHES "(^|;)--?(arch|name|o)($|[;=])")
    message(FATAL_ERROR "rockgen_add_program(${target}): -${CMAKE_MATCH_2} cannot be among the FLAGS; see ARCH and NAME")
  endif()
  set(graph "")
  if(DEFINED arg_GRAPH)
    get_filename_component(graph "${arg_GRAPH}" ABSOLUTE)
  endif()

  set(include "${CMAKE_CURRENT_BINARY_DIR}/${target}.rockgen")
  set(stem "${include}/rockgen/${arg_NAME}")
  add_custom_command(
    OUTPUT "${stem}.c" "${stem}.h"
    COMMAND "${ROCKGEN_AOT}" ${graph} ${arg_FLAGS} -arch "${arg_ARCH}" -name "${arg_NAME}" -o "${include}/rockgen"
    DEPENDS "${ROCKGEN_AOT}" ${graph}
    COMMENT "Compiling ${target} for ${arg_ARCH}"
    VERBATIM)
  add_library(${target} STATIC "${stem}.c" "${stem}.h")
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)
  target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${include}>")
  if(NOT CMAKE_C_COMPILER_LOADED)
    set_source_files_properties("${stem}.c" PROPERTIES LANGUAGE CXX)
  endif()

  string(TOLOWER "${arg_ARCH}" arch)
  if(arch MATCHES "sm_")
    if(NOT TARGET CUDA::cuda_driver)
      find_package(CUDAToolkit 12 REQUIRED)
    endif()
    target_link_libraries(${target} PUBLIC CUDA::cuda_driver)
  else()
    if(NOT TARGET hip::host)
      find_package(hip CONFIG REQUIRED PATHS ENV ROCM_PATH /opt/rocm)
    endif()
    target_link_libraries(${target} PUBLIC hip::host)
  endif()
endfunction()

cmake_policy(POP)
