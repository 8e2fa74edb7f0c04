// Routes the tokens, one warp to each, and starts the sort.
#include "routing/counts.cuh"
#include "routing/input.cuh"
#include "routing/rule.cuh"

// With no workspace, it only writes `ids_out` and `weights_out`. The direct kernels need no sort,
// and run sooner after a kernel without that code.
template <int VALUES, bool SORTS, class Kind>
__device__ __forceinline__ void route_chunk(
    const void* logits, const void* bias, void* ids_out, float* weights_out, void* workspace,
    const Rule& rule, const Sort& sort, const Placement& placement, const PlacementTensors& placing,
    const InputTensors& hidden_states, const Input& input, Kind kind) {
  let_next_kernel_start();
  if (SORTS && blockIdx.x >= sort.chunks) {
    wait_for_previous_kernel();
    return InputConverter(input, hidden_states, sort).run(sort, workspace);
  }
  const ExpertCounts counts(placement, placing);
  const Placer placer(placement, placing, sort.top_k, sort.local_experts);
  Sorter sorter(sort, workspace);
  const Router<VALUES, Kind> router(logits, bias, rule, placer.chosen(), kind);
  const int lane = threadIdx.x % 32;
  wait_for_previous_kernel();
  router.prefetch_bias();

  for (int token = sorter.first_token() + threadIdx.x / 32; token < sorter.end_token();
       token += SORT_WARPS) {
    const bool real = placer.is_real(token);
    const auto choice = router.choose(token);
    const float weight = router.weigh(token, choice);
    if (workspace) {
      const auto slot =
          placer.place(token, real, choice.expert, weight, kind.identities(), counts.own());
      if (lane < sort.top_k) sorter.record(token * sort.top_k + lane, slot.local, slot.weight);
    }
    if (lane >= placer.chosen()) continue;
    if (weights_out) weights_out[token * placer.chosen() + lane] = weight;
    router.store_id(ids_out, token, real ? choice.expert : -1);
  }
  counts.finish();
  if (SORTS && workspace) sorter.finish_counting();
}

template <int VALUES, bool SORTS>
__global__ void __launch_bounds__(SORT_THREADS, VALUES > 8 ? 1 : 2)
    route(const void* logits, const void* bias, void* ids_out, float* weights_out, void* workspace,
          const __grid_constant__ Rule rule, const __grid_constant__ Sort sort,
          const __grid_constant__ Placement placement,
          const __grid_constant__ PlacementTensors placing,
          const __grid_constant__ InputTensors hidden_states,
          const __grid_constant__ Input input) {
  route_chunk<VALUES, SORTS>(logits, bias, ids_out, weights_out, workspace, rule, sort, placement,
                             placing, hidden_states, input, Usual{});
}

template <int VALUES>
__global__ void __launch_bounds__(SORT_THREADS, VALUES > 8 ? 1 : 2)
    route_extended(const void* logits, const void* bias, void* ids_out, float* weights_out,
                   void* workspace, const __grid_constant__ Rule rule,
                   const __grid_constant__ Sort sort, const __grid_constant__ Placement placement,
                   const __grid_constant__ PlacementTensors placing,
                   const __grid_constant__ InputTensors hidden_states,
                   const __grid_constant__ Input input, const __grid_constant__ Extras extras,
                   const __grid_constant__ ExtraTensors extra) {
  route_chunk<VALUES, true>(logits, bias, ids_out, weights_out, workspace, rule, sort, placement,
                            placing, hidden_states, input, Extended{extras, extra});
}
