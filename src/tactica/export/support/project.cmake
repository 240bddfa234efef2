# Written by `tactica export`, which replaces it when run again.
cmake_minimum_required(VERSION 3.16)
if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "")
endif()
project(tactica_MODEL C)
include(GNUInstallDirs)
find_package(Threads REQUIRED)

set(support @SUPPORT@)
set(kernels @KERNELS@)

add_library(tactica_MODEL SHARED model.c ${support} ${kernels})
set_target_properties(tactica_MODEL PROPERTIES C_STANDARD 11 C_EXTENSIONS ON C_VISIBILITY_PRESET hidden)
target_include_directories(tactica_MODEL PRIVATE support PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(tactica_MODEL PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})

# Formulas round as they do in Python, whatever flags the enclosing project has.
set(exact -w -fno-fast-math -ffp-contract=off -fsigned-char)
set_source_files_properties(model.c PROPERTIES COMPILE_OPTIONS "${exact};$<$<NOT:$<CONFIG:Debug>>:-O1>")
if("support/cpu.c" IN_LIST support)
  set(tuning "$<$<NOT:$<CONFIG:Debug>>:-O2>" -ftree-vectorize)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    option(TACTICA_AVX2 "Use AVX2 and FMA, without which the CPU's kernels are several times slower" ON)
    if(TACTICA_AVX2)
      list(APPEND tuning -mavx2 -mfma)
      target_compile_definitions(tactica_MODEL PRIVATE TACTICA_AVX2)
    endif()
  endif()
  if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
    # A load that sinks into one side of a Where becomes a masked load, which GCC 12 vectorizes wrongly.
    list(APPEND tuning -fvect-cost-model=dynamic -fno-thread-jumps -fno-tree-sink)
  endif()
  set_source_files_properties(support/gemm.c PROPERTIES COMPILE_OPTIONS "${tuning};-ffp-contract=fast")
  if(kernels)
    set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS
      "${exact};${tuning};-fopenmp-simd;-fno-math-errno;-fno-trapping-math")
  endif()
endif()

add_executable(tactica_MODEL_run support/run.c)
set_target_properties(tactica_MODEL_run PROPERTIES OUTPUT_NAME run BUILD_RPATH_USE_ORIGIN ON)
target_link_libraries(tactica_MODEL_run PRIVATE tactica_MODEL)
if(NOT CMAKE_CURRENT_BINARY_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/tactica_MODEL.weights" "${CMAKE_CURRENT_BINARY_DIR}/tactica_MODEL.weights"
    COPY_ON_ERROR SYMBOLIC)
endif()

install(TARGETS tactica_MODEL EXPORT tactica_MODEL LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
install(DIRECTORY include/ DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(FILES tactica_MODEL.weights DESTINATION "${CMAKE_INSTALL_DATADIR}/tactica" PERMISSIONS @PERMISSIONS@)
install(EXPORT tactica_MODEL FILE tactica_MODELConfig.cmake DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/tactica_MODEL")
