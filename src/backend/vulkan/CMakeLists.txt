if(NOT ROTON_HAS_VULKAN)
  target_sources(roton_core PRIVATE absent.c)
  return()
endif()

file(GLOB shader_headers CONFIGURE_DEPENDS shaders/*.glsl shaders/*.h)
set(embedded "#include \"backend/vulkan/pipelines.h\"\n")
set(compiled_shaders "")

# Defines shader_NAME. It is not optimised: that would fuse float operations, and drivers optimise for themselves.
macro(add_shader name source)
  set(words ${CMAKE_CURRENT_BINARY_DIR}/${name}.words)
  add_custom_command(OUTPUT ${words}
    COMMAND ${ROTON_GLSLC} --target-env=vulkan1.2 -O0 -mfmt=c ${ARGN} -o ${words}
            ${CMAKE_CURRENT_SOURCE_DIR}/shaders/${source}.comp
    DEPENDS shaders/${source}.comp ${shader_headers} VERBATIM)
  list(APPEND compiled_shaders ${words})
  string(APPEND embedded "\nstatic const uint32_t ${name}[] =\n#include \"${name}.words\"\n;\n"
    "const struct shader shader_${name} = {\"${name}\", ${name}, sizeof ${name}};\n")
endmacro()

foreach(name attend attend_finish attend_place elements embed ngram_gate norm probe remember route sample
        scan scan_finish scan_prepare score select_choose select_place select_score short_conv sort_pairs)
  add_shader(${name} ${name})
endforeach()
foreach(name product_few product_staged product_tiled)
  add_shader(${name} ${name})
  add_shader(${name}_dot ${name} -DINTEGER_DOT)
endforeach()
foreach(name product_matrix product_matrix_few)
  if(ROTON_HAS_VULKAN_MATRICES)
    add_shader(${name} ${name})
  else()
    string(APPEND embedded "\nconst struct shader shader_${name} = {0};\n")
  endif()
endforeach()

file(GENERATE OUTPUT shaders.c CONTENT "${embedded}")

add_library(roton_vulkan OBJECT
  ${CMAKE_CURRENT_BINARY_DIR}/shaders.c
  ${compiled_shaders}
  commands.c
  compile.c
  driver.c
  memory.c
  pipeline_file.c
  pipelines.c
  probe.c
  record.c
  record_attention.c
  record_encoder.c
  record_product.c
  record_route.c
  record_rows.c
  record_selection.c
  record_states.c
  spirv.c
  steps.c
  supports.c
  tables.c
  trace.c
  vulkan.c
  weights.c
)
target_include_directories(roton_vulkan PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(roton_vulkan SYSTEM PRIVATE ${ROTON_VULKAN_INCLUDE_DIR})
target_compile_definitions(roton_vulkan PRIVATE _GNU_SOURCE $<$<BOOL:${ROTON_HAS_VULKAN_MATRICES}>:ROTON_VULKAN_MATRICES>)
target_sources(roton_core PRIVATE $<TARGET_OBJECTS:roton_vulkan>)
