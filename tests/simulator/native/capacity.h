// How much memory the devices have.
#pragma once

#include <cstddef>

namespace sim {

constexpr size_t FULL_CAPACITY = 80ull << 30;

// `outside` is taken by something other than the allocator, as by CUDA's context and NCCL's buffers.
void set_capacity(size_t total, size_t outside);

}  // namespace sim
