# Benchmark programs.

# These take the commands' own flags.
add_library(bench_flags OBJECT ../src/cli/command.c
  ../src/cli/settings/flag.c ../src/cli/settings/model_flags.c ../src/cli/settings/suggest.c)
target_link_libraries(bench_flags PUBLIC roton_core)
add_executable(stream_gaps stream_gaps.c)
target_link_libraries(stream_gaps PRIVATE bench_flags)

add_executable(prompt_tokens prompt_tokens.c)
target_link_libraries(prompt_tokens PRIVATE test_support)

add_library(cpu_limits OBJECT cpu_bandwidth.c cpu_peak.c)
target_link_libraries(cpu_limits PUBLIC roton_core)
add_executable(cpu_kernels cpu_kernels.c)
target_link_libraries(cpu_kernels PRIVATE bench_flags cpu_limits test_support)
add_executable(cpu_step cpu_step.c cpu_trace.c)
target_link_libraries(cpu_step PRIVATE bench_flags cpu_limits)

add_executable(host_overhead host_overhead.c)
target_link_libraries(host_overhead PRIVATE test_support)
add_executable(host_tier host_tier.c)
target_link_libraries(host_tier PRIVATE bench_flags)
add_executable(many_prompts many_prompts.c)
target_link_libraries(many_prompts PRIVATE test_support)

if(CMAKE_CUDA_COMPILER)
  add_executable(gpu_step gpu_step.c timed_step.c)
  target_link_libraries(gpu_step PRIVATE bench_flags)
  add_executable(expert_locality expert_locality.c)
  target_link_libraries(expert_locality PRIVATE bench_flags)
endif()

if(ROTON_HAS_VULKAN)
  add_executable(vulkan_step vulkan_step.c timed_step.c)
  target_link_libraries(vulkan_step PRIVATE bench_flags)
  target_include_directories(vulkan_step SYSTEM PRIVATE ${ROTON_VULKAN_INCLUDE_DIR})
endif()

add_executable(token_masks token_masks.c)
target_link_libraries(token_masks PRIVATE test_support)

add_executable(draft_replay draft_replay.c)
target_link_libraries(draft_replay PRIVATE bench_flags)
add_executable(draft_ranks draft_ranks.c)
target_link_libraries(draft_ranks PRIVATE bench_flags)
target_link_options(draft_ranks PRIVATE LINKER:--wrap=model_run,--wrap=model_run_drafter)
