# libroton: what roton.h declares, with as much of the core as that needs, and no other name visible.
add_library(roton_interface OBJECT library.c library_chat.c library_embed.c library_reply.c)
target_include_directories(roton_interface PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(roton_interface PUBLIC roton_core)

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(roton_shared SHARED)
target_link_libraries(roton_shared PRIVATE roton_interface)
target_include_directories(roton_shared INTERFACE ${PROJECT_SOURCE_DIR}/include)
set_target_properties(roton_shared PROPERTIES OUTPUT_NAME roton VERSION ${PROJECT_VERSION} SOVERSION 0
  LINK_DEPENDS ${exports} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_executable(chat_example ${PROJECT_SOURCE_DIR}/examples/chat.c)
target_link_libraries(chat_example PRIVATE roton_shared)

if(APPLE) # it has neither GNU's linker nor objcopy, and so gets no archive
  file(GENERATE OUTPUT exports.txt CONTENT "_roton_*\n")
  target_link_options(roton_shared PRIVATE LINKER:-exported_symbols_list,${CMAKE_CURRENT_BINARY_DIR}/exports.txt)
  return()
endif()
target_link_options(roton_shared PRIVATE LINKER:--version-script=${exports} LINKER:--as-needed)

# An archive has no list of exports. So the parts are linked into one object, whose other names are then made local.
set(archives $<TARGET_FILE:roton_core>)
if(TARGET roton_kernels)
  list(APPEND archives $<TARGET_FILE:roton_kernels> $<TARGET_FILE:CUDA::cudart_static>)
endif()
add_custom_command(OUTPUT roton.o
  COMMAND ${CMAKE_LINKER} -r --force-group-allocation -o roton.o $<TARGET_OBJECTS:roton_interface> ${archives}
  COMMAND ${CMAKE_OBJCOPY} --wildcard --weaken-symbol=_Z* roton.o # C++'s unique symbols cannot be made local as they are
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=roton_* roton.o
  DEPENDS roton_interface $<TARGET_OBJECTS:roton_interface> roton_core $<TARGET_NAME_IF_EXISTS:roton_kernels>
  COMMAND_EXPAND_LISTS VERBATIM)
add_library(roton_static STATIC roton.o)
set_target_properties(roton_static PROPERTIES OUTPUT_NAME roton LINKER_LANGUAGE C
  ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
