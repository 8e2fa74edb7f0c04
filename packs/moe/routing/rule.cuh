// Chooses a token's experts and their weights.
//
// A token's time here is one chain of dependent steps, so the rarer rules have their own kernels.
#pragma once

#include <cfloat>

#include "common/index_math.h"
#include "common/numbers.cuh"
#include "common/ptx.cuh"

constexpr float EPSILON = 1e-20f;

enum class Score : int { logit, softmax, sigmoid, sqrt_softplus };  // the last needs Extended

struct Rule {
  int experts;
  int groups, top_groups;
  int group_lanes;  // a power of two: this many lanes share a group's experts
  Score score;
  bool rank_by_score;  // or else by logit, which orders the same and never saturates
  bool normalize;
  float scale;
  FloatType logits_type, bias_type;
  int id_bytes;
};

struct Extras {
  float epsilon;
  float cap, inverse_cap;  // or zeros
  bool group_maximum;
  FloatType scale_type;
  int vocabulary, table_bytes, token_bytes;
  int identities;
};

// Each may be null.
struct ExtraTensors {
  const void* expert_scale;
  const void* table;  // [vocabulary, chosen]: the experts, whatever the logits are
  const void* token_ids;
};

// Keys order as their floats do, with NaN below them all, and NO_KEY below that.
constexpr uint32_t NO_KEY = 0, NAN_KEY = 1;

__device__ uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0f);  // -0 ties with +0
  return value != value ? NAN_KEY : bits ^ (bits >> 31 ? 0xffffffffu : 0x80000000u);
}

__device__ float value_of(uint32_t key) {
  return key <= NAN_KEY ? -INFINITY
                        : __uint_as_float(key ^ (key >> 31 ? 0x80000000u : 0xffffffffu));
}

__device__ float warp_max(float value) {
  return value_of(__reduce_max_sync(ALL_LANES, key_of(value)));
}

// The test keeps an infinite maximum from making a NaN.
__device__ float exp_below(float logit, float top) {
  return expf(logit == top ? 0.0f : logit - top);
}

struct Softmax {
  float top, sum;
};

__device__ float score_of(float logit, Score score, Softmax softmax) {
  const bool sigmoid = score == Score::sigmoid;
  const float power = exp_below(sigmoid ? -logit : logit, sigmoid ? 0.0f : softmax.top);
  const float sum = at_most(sigmoid ? 1.0f + power : softmax.sum, FLT_MAX);
  const float share = (sigmoid ? 1.0f : power) * inverse(sum);
  return score == Score::logit ? logit : share;
}

// What differs between the two kinds of kernel. This one is for the usual rules.
struct Usual {
  __device__ float capped(float logit) const { return logit; }
  __device__ float score(float logit, Score kind, Softmax softmax) const {
    return score_of(logit, kind, softmax);
  }
  __device__ bool group_maximum() const { return false; }
  __device__ bool has_table() const { return false; }
  __device__ int listed(int, int, int) const { return -1; }
  __device__ float epsilon() const { return EPSILON; }
  __device__ int identities() const { return 0; }
  __device__ float scaled(float weight, int) const { return weight; }
};

struct Extended {
  const Extras& extras;
  const ExtraTensors& tensors;

  __device__ float capped(float logit) const {
    return extras.cap ? extras.cap * tanhf(logit * extras.inverse_cap) : logit;
  }

  __device__ float score(float logit, Score kind, Softmax softmax) const {
    if (kind != Score::sqrt_softplus) return score_of(logit, kind, softmax);
    constexpr float LINEAR = 20.0f;  // from here on, softplus is its argument in FP32
    return sqrtf(logit > LINEAR ? logit : log1pf(expf(logit)));
  }

  __device__ bool group_maximum() const { return extras.group_maximum; }
  __device__ bool has_table() const { return tensors.table; }

  // Lane j returns the table's j-th expert, or -1 if the token or that expert is out of range.
  __device__ int listed(int token, int chosen, int experts) const {
    const int lane = threadIdx.x % 32;
    const uint64_t word = load_id(tensors.token_ids, extras.token_bytes, token);
    if (lane >= chosen || word >= extras.vocabulary) return -1;
    const uint64_t expert = load_id(tensors.table, extras.table_bytes, int(word) * chosen + lane);
    return expert < experts ? int(expert) : -1;
  }

  __device__ float epsilon() const { return extras.epsilon; }
  __device__ int identities() const { return extras.identities; }

  __device__ float scaled(float weight, int expert) const {
    if (expert < 0) return 0.0f;
    if (!tensors.expert_scale) return weight;
    return weight * load_float(tensors.expert_scale, extras.scale_type, expert);
  }
};

// The experts that this lane looks after: `count` of them, from `first` in steps of `stride`. Its
// values past those mean nothing.
struct LaneExperts {
  int group, first, stride, count;

  __device__ explicit LaneExperts(const Rule& rule) {
    const int lane = threadIdx.x % 32, size = rule.experts / rule.groups;
    const int place = lane & (rule.group_lanes - 1);
    stride = rule.group_lanes;
    group = lane / stride;
    first = group * size + place;
    count = group < rule.groups ? ceil_div(size - place, stride) : 0;
  }

  // No load has a branch of its own, so that all are in flight together.
  template <int VALUES>
  __device__ void add(float (&values)[VALUES], const void* from, FloatType type, int64_t offset,
                      unsigned experts) const {
    const unsigned step = kept(stride);  // or every index is kept from token to token
    const auto all = [&](FloatType known) {
      const void* row = at_offset<void>(from, offset * (known == FloatType::f32 ? 4 : 2));
      asm volatile("" : "+l"(row));
      __builtin_assume(__isGlobal(row));
#pragma unroll
      for (int v = 0; v < VALUES; ++v) {
        values[v] += load_float(row, known, min(first + v * step, experts - 1));
      }
    };
    if (type == FloatType::f32) all(FloatType::f32);
    else if (type == FloatType::bf16) all(FloatType::bf16);
    else all(FloatType::f16);
  }
};

template <int VALUES>
__device__ Softmax softmax_over(const float (&logits)[VALUES], int count) {
  float top = -INFINITY, sum = 0;
#pragma unroll
  for (int v = 0; v < VALUES; ++v) top = fmaxf(top, v < count ? logits[v] : top);
  top = warp_max(top);
#pragma unroll
  for (int v = 0; v < VALUES; ++v) sum += v < count ? exp_below(logits[v], top) : 0.0f;
  return {top, warp_sum(sum)};
}

// A group is worth the sum of its two best keys, or with `maximum` the best alone.
template <int VALUES>
__device__ bool group_survives(const uint32_t (&keys)[VALUES], const Rule& rule, int group,
                               bool maximum) {
  uint32_t best = NO_KEY, second = NO_KEY;
#pragma unroll
  for (uint32_t key : keys) second = max(second, min(best, key)), best = max(best, key);
  for (int step = rule.group_lanes / 2; step; step /= 2) {
    const uint32_t other = __shfl_xor_sync(ALL_LANES, best, step);
    second = max(max(second, __shfl_xor_sync(ALL_LANES, second, step)), min(best, other));
    best = max(best, other);
  }
  const uint32_t worth = key_of(value_of(best) + (maximum ? 0.0f : value_of(second)));
  int rank = 0;
  for (int first = 0; first < rule.groups; first += 8) {
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const int rival = first + r;
      const uint32_t theirs = __shfl_sync(ALL_LANES, worth, rival * rule.group_lanes);
      rank += rival < rule.groups & (theirs > worth | theirs == worth & rival < group);
    }
  }
  return rank < rule.top_groups;
}

struct Candidate {
  uint32_t key;
  int place;
};

// By halves, so that the comparisons need not wait for each other. The lower place wins a tie.
template <int FIRST, int COUNT> __device__ Candidate best_of(const uint32_t* keys) {
  if constexpr (COUNT == 1) {
    return {keys[FIRST], FIRST};
  } else {
    const Candidate low = best_of<FIRST, COUNT / 2>(keys);
    const Candidate high = best_of<FIRST + COUNT / 2, COUNT / 2>(keys);
    return {max(low.key, high.key), high.key > low.key ? high.place : low.place};
  }
}

// Lane j returns the j-th best expert. The lowest index wins a tie.
template <int VALUES>
__device__ int take_best_exactly(uint32_t (&keys)[VALUES], const LaneExperts& share, int top_k) {
  int mine = 0;
#pragma unroll 1
  for (int j = 0; j < top_k; ++j) {
    const auto [best, place] = best_of<0, VALUES>(keys);
    const int expert = share.first + place * share.stride;
    const int bid = best == __reduce_max_sync(ALL_LANES, best) ? expert : INT32_MAX;
    const int winner = __reduce_min_sync(ALL_LANES, bid);
#pragma unroll
    for (int v = 0; v < VALUES; ++v) {
      if (winner == bid & place == v) keys[v] = NO_KEY;
    }
    if (threadIdx.x % 32 == j) mine = winner;
  }
  return mine;
}

// The same, in far fewer steps. An expert's index takes the place of its key's last bits, so
// that one reduction finds it. That is wrong only if those bits decide between two of the best.
template <int VALUES>
__device__ int take_best(uint32_t (&keys)[VALUES], const LaneExperts& share, int top_k) {
  constexpr uint32_t INDEX = MAX_EXPERTS - 1;
  uint32_t marked[VALUES];
#pragma unroll
  for (int v = 0; v < VALUES; ++v) {
    marked[v] = keys[v] & ~INDEX | ~(share.first + v * share.stride) & INDEX;
  }
  uint32_t last = 0, mine = 0;
  bool close = false;
#pragma unroll 1
  for (int j = 0; j <= top_k; ++j) {
    uint32_t below = 0;  // those under the last winner wrap around, and so come first
#pragma unroll
    for (uint32_t each : marked) below = max(below, each - last);
    const uint32_t winner = last + __reduce_max_sync(ALL_LANES, below);
    close |= (winner ^ last) <= INDEX;
    if (threadIdx.x % 32 == j) mine = winner;
    last = winner;
  }
  if (__builtin_expect(close, false)) {
    bool narrow = true;  // as 16-bit logits are, whose ties are common
#pragma unroll
    for (uint32_t key : keys) narrow &= key == NO_KEY | (key & INDEX) == (key >> 31 ? 0 : INDEX);
    if (!__all_sync(ALL_LANES, narrow)) return take_best_exactly(keys, share, top_k);
  }
  return threadIdx.x % 32 < top_k ? ~mine & INDEX : 0;
}

template <class Kind>
__device__ float weight_of(float logit, bool chosen, const Rule& rule, Kind kind, Softmax softmax) {
  const bool renormalized = rule.normalize && rule.score == Score::softmax;
  if (renormalized) softmax = {warp_max(chosen ? logit : -INFINITY), 1.0f};
  float weight = chosen ? kind.score(logit, rule.score, softmax) : 0.0f;
  if (rule.normalize) weight /= warp_sum(weight) + kind.epsilon();
  return weight * rule.scale;
}

// Routes a token with one warp, in which each lane looks after at most VALUES experts.
template <int VALUES, class Kind> class Router {
 public:
  __device__ Router(const void* logits, const void* bias, const Rule& rule, int top_k, Kind kind)
      : logits_(logits), bias_(bias), rule_(rule), share_(rule), top_k_(top_k), kind_(kind) {}

  // So that the bias arrives together with the logits. Each warp of the block fetches 1 KiB.
  __device__ void prefetch_bias() const {
    const int bytes = rule_.experts * (rule_.bias_type == FloatType::f32 ? 4 : 2);
    if (bias_ && threadIdx.x * 32 < bytes) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(at_offset<char>(bias_, threadIdx.x * 32)));
    }
  }

  struct Choice {
    int expert;  // in lane j, the j-th best
    Softmax softmax;
  };

  __device__ __forceinline__ Choice choose(int token) const {
    float values[VALUES] = {};
    share_.add(values, logits_, rule_.logits_type, row(token), rule_.experts);
#pragma unroll
    for (float& value : values) value = kind_.capped(value);

    Softmax softmax{};
    if (rule_.score == Score::softmax && (rule_.rank_by_score || !rule_.normalize)) {
      softmax = softmax_over(values, share_.count);
    }
    if (rule_.rank_by_score) {
#pragma unroll
      for (float& value : values) value = kind_.score(value, rule_.score, softmax);
    }
    if (bias_) share_.add(values, bias_, rule_.bias_type, 0, rule_.experts);
    uint32_t keys[VALUES];
#pragma unroll
    for (int v = 0; v < VALUES; ++v) keys[v] = v < share_.count ? key_of(values[v]) : NO_KEY;
    if (rule_.groups > 1 && !group_survives(keys, rule_, share_.group, kind_.group_maximum())) {
#pragma unroll
      for (uint32_t& key : keys) key = NO_KEY;
    }
    return {kind_.has_table() ? kind_.listed(token, top_k_, rule_.experts)
                              : take_best(keys, share_, top_k_),
            softmax};
  }

  __device__ __forceinline__ float weigh(int token, Choice choice) const {
    const bool lost = kind_.has_table() && choice.expert < 0;
    const bool chosen = int(threadIdx.x % 32) < top_k_ && !lost;
    const int64_t index = row(token) + (lost ? 0 : choice.expert);
    const float logit = kind_.capped(load_float(logits_, rule_.logits_type, index));
    return kind_.scaled(weight_of(logit, chosen, rule_, kind_, choice.softmax), choice.expert);
  }

  // For `ids_out`, which is null if the rule's `id_bytes` is 0.
  __device__ void store_id(void* ids, int token, int id) const {
    const int slot = token * top_k_ + threadIdx.x % 32;
    if (rule_.id_bytes == 2) static_cast<int16_t*>(ids)[slot] = id;
    if (rule_.id_bytes == 4) static_cast<int32_t*>(ids)[slot] = id;
    if (rule_.id_bytes == 8) static_cast<int64_t*>(ids)[slot] = id;
  }

 private:
  __device__ int64_t row(int token) const { return int64_t{token} * rule_.experts; }

  const void *logits_, *bias_;
  const Rule& rule_;
  LaneExperts share_;
  int top_k_;
  Kind kind_;
};
