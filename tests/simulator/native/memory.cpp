#include "memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "capacity.h"
#include "device.h"
#include "findings.h"

namespace sim {
namespace {

using at::Tensor;
using Bytes = std::shared_ptr<char>;
using Stats = c10::CachingDeviceAllocator::DeviceStats;

constexpr uintptr_t DEVICE_BIT = 1ull << 55;  // In a device's addresses, so that the host crashes on them.
constexpr size_t ALIGNMENT = 512;
std::atomic<size_t> capacity = FULL_CAPACITY, taken_outside = 0;

struct Access {
  Tick tick;
  bool writes;
  uintptr_t begin, end;
  std::string kernel;

  std::string describe() const { return kernel + (writes ? " writes on " : " reads on ") + describe_stream(tick.stream); }
};

struct Block {
  Bytes bytes;
  size_t size;
  int device, stream;
  std::vector<Access> accesses;
  std::set<int> recorded_streams;
};

auto& mutex = *new std::mutex;
auto& blocks = *new std::map<uintptr_t, Block>;  // By the device's address.
auto& stats = *new std::array<Stats, DEVICES>;
// For each stream, what other streams did with blocks that have gone back to its pool.
auto& uses_of_freed = *new std::map<int, std::vector<Access>>;
auto& pinned = *new std::map<uintptr_t, size_t>;

// The next two need the lock.
Block* block_at(const void* address) {
  auto found = blocks.upper_bound(uintptr_t(address));
  if (found == blocks.begin()) return nullptr;
  --found;
  return uintptr_t(address) < found->first + found->second.size ? &found->second : nullptr;
}

void count(int device, size_t size, bool is_allocated) {
  Stats& all = stats[device];
  for (auto* bytes : {&all.allocated_bytes[0], &all.reserved_bytes[0], &all.active_bytes[0]}) {
    is_allocated ? bytes->increase(size) : bytes->decrease(size);
  }
  is_allocated ? all.allocation[0].increase(1) : all.allocation[0].decrease(1);
}

Bytes bytes_at(const void* address) {
  std::lock_guard lock(mutex);
  Block* block = block_at(address);
  return block ? Bytes(block->bytes, (char*)(uintptr_t(address) & ~DEVICE_BIT)) : nullptr;
}

void release(void* address) {
  std::lock_guard lock(mutex);
  Block block = std::move(blocks.extract(uintptr_t(address)).mapped());
  // CUDA records an event on each recorded stream now, and keeps the block back until all of them have passed.
  Clock awaited;
  for (int stream : block.recorded_streams) awaited.join(clock_of(stream));
  for (Access& access : block.accesses) {
    if (access.tick.stream != block.stream && !awaited.covers(access.tick)) uses_of_freed[block.stream].push_back(access);
  }
  count(block.device, block.size, false);
}

size_t bytes_spanned(const Tensor& tensor) {
  return tensor.numel() ? at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()) : 0;
}

size_t bytes_needed(const Tensor& tensor) {
  return tensor.numel() ? tensor.storage_offset() * tensor.itemsize() + bytes_spanned(tensor) : 0;
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    int device = current_device(), stream = current_stream(device);
    if (!size) return {nullptr, c10::Device(SIM, device)};
    size = (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    Bytes bytes(size <= getMemoryInfo(device).first ? (char*)aligned_alloc(ALIGNMENT, size) : nullptr, free);
    TORCH_CHECK_WITH(OutOfMemoryError, bytes, "The simulated device is out of memory for ", size, " bytes");
    memset(bytes.get(), 0xff, size);  // NaN in every floating type, for whoever reads before writing.
    mark_selected(device);
    Clock clock = clock_of(stream);

    std::lock_guard lock(mutex);
    // A caching allocator could now hand out any block that this stream has freed.
    for (Access& access : std::exchange(uses_of_freed[stream], {})) {
      if (clock.covers(access.tick)) continue;
      note(Finding::Race, "a freed block may be reused on " + describe_stream(stream) + " while " + access.describe());
    }
    count(device, size, true);
    uintptr_t address = uintptr_t(bytes.get()) | DEVICE_BIT;
    blocks[address] = {bytes, size, device, stream};
    // Copy-on-write needs the context to be the address.
    return {(void*)address, (void*)address, release, c10::Device(SIM, device)};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    auto copy = [to = bytes_at(to), from = bytes_at(from), size] { memcpy(to.get(), from.get(), size); };
    if (size) run_in_order(current_stream(current_device()), copy);
  }

  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override { record_stream(memory, number_of(stream)); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}

  Stats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex);
    return stats[device];
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex);
    Stats& all = stats[device];
    for (auto* bytes : {&all.allocated_bytes[0], &all.reserved_bytes[0], &all.active_bytes[0]}) bytes->reset_peak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex);
    size_t taken = taken_outside + stats[device].allocated_bytes[0].current, total = capacity;
    return {total - std::min(taken, total), total};
  }
};

struct PinnedAllocator final : c10::Allocator {
  // As with CUDA's, the context is not the address, which rules out copy-on-write.
  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, c10::Device(c10::kCPU)};
    char* address = (char*)aligned_alloc(ALIGNMENT, (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
    std::lock_guard lock(mutex);
    pinned[uintptr_t(address)] = size;
    return {address, address + 1, release_pinned, c10::Device(c10::kCPU)};
  }

  static void release_pinned(void* context) {
    char* address = (char*)context - 1;
    std::lock_guard lock(mutex);
    pinned.erase(uintptr_t(address));
    free(address);
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

// Needs the lock.
void check_access(const Tensor& tensor, Access access, const Clock& clock, const Clock& host) {
  if (!tensor.defined() || !tensor.is_privateuseone() || !tensor.numel()) return;
  Block* block = block_at(tensor.storage().data());
  if (!block) return;
  access.begin = uintptr_t(tensor.storage().data()) + tensor.storage_offset() * tensor.itemsize();
  access.end = access.begin + bytes_spanned(tensor);

  std::vector<Access> kept;
  for (Access& earlier : block->accesses) {
    bool same_stream = earlier.tick.stream == access.tick.stream;
    bool is_ordered = same_stream || clock.covers(earlier.tick);
    bool overlaps = earlier.begin < access.end && access.begin < earlier.end;
    if (!is_ordered && overlaps && (access.writes || earlier.writes)) {
      note(Finding::Race, access.describe() + " what " + earlier.describe());
    }
    // The earlier access can be forgotten if whatever would race with it races with this one too.
    bool lies_inside = access.begin <= earlier.begin && earlier.end <= access.end;
    bool is_superseded = is_ordered && lies_inside && (access.writes || (same_stream && !earlier.writes));
    if (!is_superseded && !host.covers(earlier.tick)) kept.push_back(std::move(earlier));
  }
  kept.push_back(std::move(access));
  block->accesses = std::move(kept);
}

}  // namespace

void set_capacity(size_t total, size_t outside) {
  capacity = total;
  taken_outside = outside;
}

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr fresh = device_allocator()->allocate(bytes);
  if (storage.data()) device_allocator()->copy_data(fresh.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

void grow_storage_to_fit(const Tensor& tensor) {
  if (bytes_needed(tensor) > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes_needed(tensor));
}

void record_stream(const c10::DataPtr& memory, int stream) {
  // CUDA's ignores memory with another deleter too, and so all that is marked copy-on-write.
  if (memory.get_deleter() != release) return;
  std::lock_guard lock(mutex);
  if (Block* block = block_at(memory.get())) block->recorded_streams.insert(stream);
}

void excuse_use(const Tensor& tensor, int stream) {
  std::lock_guard lock(mutex);
  if (Block* block = block_at(tensor.storage().data())) block->recorded_streams.insert(stream);
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  std::lock_guard lock(mutex);
  auto found = pinned.upper_bound(uintptr_t(address));
  if (found == pinned.begin()) return false;
  --found;
  return uintptr_t(address) < found->first + found->second;
}

int64_t pinned_bytes() {
  std::lock_guard lock(mutex);
  int64_t total = 0;
  for (auto& [address, size] : pinned) total += std::bit_ceil(size);
  return total;
}

c10::Storage host_storage(const c10::Storage& storage) {
  auto* owner = new Bytes(bytes_at(storage.data()));
  c10::DataPtr memory(owner->get(), owner, [](void* owner) { delete (Bytes*)owner; }, c10::Device(c10::kCPU));
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(memory), c10::GetCPUAllocator(), true};
}

Tensor host_view(const Tensor& tensor) {
  check_has_memory(tensor);
  return laid_out_like(tensor, host_storage(tensor.storage()), CPU_KEYS);
}

Tensor laid_out_like(const Tensor& like, c10::Storage storage, c10::DispatchKeySet keys) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

void check_has_memory(const Tensor& tensor) {
  bool fits = tensor.storage().data() && bytes_needed(tensor) <= tensor.storage().nbytes();
  TORCH_CHECK(fits || !tensor.numel(), "Illegal memory access: a kernel got a tensor with no memory behind it");
}

void make_writable(const Tensor& tensor) {
  if (tensor.numel()) tensor.storage().mutable_data();
}

void check_accesses(const Launch& launch, const std::string& kernel, at::TensorList reads, at::TensorList writes) {
  Clock host = clock_of_host();
  std::unique_lock lock(mutex);
  for (const Tensor& tensor : reads) check_access(tensor, {launch.tick, false, 0, 0, kernel}, launch.clock, host);
  for (const Tensor& tensor : writes) check_access(tensor, {launch.tick, true, 0, 0, kernel}, launch.clock, host);
  lock.unlock();
  tell();
}

}  // namespace sim
