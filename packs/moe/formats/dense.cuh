// 16-bit weights, [experts, n, k].
#pragma once

#include "formats/layouts/rows.cuh"

namespace formats {

template <class Type> struct dense : Rows<16> {
  using T = Type;
  static constexpr bool DECODED = false;
};

}  // namespace formats
