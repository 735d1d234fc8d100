# What a host needs to link the library: in this build, and after `cmake --install`.

# A host may be a C project, which has no OpenMP::OpenMP_CXX and links without the C++ runtime. So
# both are passed on as plain libraries.
set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|m)$")
list(REMOVE_DUPLICATES runtime)
if(SPANSTEP_OPENMP)
  separate_arguments(openmp_flags NATIVE_COMMAND "${OpenMP_CXX_FLAGS}")
  target_compile_options(spanstep PRIVATE ${openmp_flags})
  target_include_directories(spanstep SYSTEM PRIVATE ${OpenMP_CXX_INCLUDE_DIRS})
  foreach(name ${OpenMP_CXX_LIB_NAMES})
    if(name MATCHES "^(gomp|pthread)$")
      list(APPEND runtime ${name})
    else()
      list(APPEND runtime ${OpenMP_${name}_LIBRARY})
    endif()
  endforeach()
else()
  list(APPEND runtime ${CMAKE_THREAD_LIBS_INIT})
endif()
# A C++ link has its runtime already, and naming it again would cancel -static-libstdc++.
set(linked ${runtime})
list(TRANSFORM linked REPLACE "^(stdc\\+\\+|c\\+\\+)$" "$<$<NOT:$<LINK_LANGUAGE:CXX>>:\\1>")
target_link_libraries(spanstep PRIVATE ${linked})

if(NOT SPANSTEP_INSTALL)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/spanstep)
install(TARGETS spanstep spanstep_c EXPORT spanstep INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/spanstep TYPE INCLUDE)
install(EXPORT spanstep NAMESPACE spanstep:: FILE core.cmake DESTINATION ${config_dir})
install(FILES cmake/spanstepConfig.cmake DESTINATION ${config_dir})
write_basic_package_version_file(spanstepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/spanstepConfigVersion.cmake DESTINATION ${config_dir})

# Paths are relative to the .pc file, so that an installed tree can move.
list(TRANSFORM runtime PREPEND -l REGEX "^[^/-]")
list(JOIN runtime " " runtime)
if(BUILD_SHARED_LIBS)
  set(runtime "")
endif()
file(RELATIVE_PATH includes ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT spanstep.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@includes@

Name: spanstep
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lspanstep @runtime@
]])
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/spanstep.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
