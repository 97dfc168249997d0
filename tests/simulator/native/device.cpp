#include "device.h"

#include <unistd.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>

#include "copies.h"
#include "memory.h"

namespace sim {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

thread_local int device_now = 0;
thread_local c10::StreamId stream_now[DEVICES] = {};  // To torch, each device's default stream has the id 0.
std::atomic<bool> is_selected[DEVICES];

using Time = std::chrono::steady_clock;

struct Event {
  Clock clock;
  std::shared_ptr<Time::time_point> reached;  // When its stream came to it. Only an event with timing has this.
};

Stream make_stream(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, Device(SIM, index_of(device)), id);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(SIM, device_now); }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < DEVICES, "invalid device ordinal");
    if (index_of(device) != device_now) mark_selected(index_of(device));
    device_now = index_of(device);
  }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  // The end of a guard, where CUDA takes care to make no context.
  void uncheckedSetDevice(Device device) const noexcept override { device_now = index_of(device); }

  Stream getStream(Device device) const override { return make_stream(device, stream_now[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return make_stream(device, 0); }
  Stream getNewStream(Device device, int) const override { return make_stream(device, new_stream()); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

  Stream exchangeStream(Stream stream) const override {
    return make_stream(stream.device(), std::exchange(stream_now[index_of(stream.device())], stream.id()));
  }

  // A stream's query orders nothing, so that a watchdog's poll hides no race.
  bool queryStream(const Stream& stream) const override { return has_run(clock_of(number_of(stream))); }

  void synchronizeStream(const Stream& stream) const override {
    host_waits(clock_of(number_of(stream)), "stream.synchronize");
  }

  void synchronizeDevice(DeviceIndex) const override { host_waits(clock_of_all_streams(), "device.synchronize"); }

  void recordDataPtrOnStream(const c10::DataPtr& memory, const Stream& stream) const override {
    record_stream(memory, number_of(stream));
  }

  void record(void** event, const Stream& stream, DeviceIndex device, c10::EventFlag flag) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "Event device does not match recording stream's device");
    if (!*event) *event = new Event;
    std::shared_ptr<Time::time_point> reached;
    if (flag == c10::EventFlag::BACKEND_DEFAULT) {  // Which is what `enable_timing` comes to.
      reached = std::make_shared<Time::time_point>();
      submit(number_of(stream), [reached](Tick) {
        *reached = Time::now();
        return true;
      });
    }
    *(Event*)*event = {clock_of(number_of(stream)), reached};
  }

  void block(void* event, const Stream& stream) const override {
    if (event) stream_waits(number_of(stream), ((Event*)event)->clock);
  }

  // The script's own thread may read what has arrived by an event, as on a GPU. Another thread's poll orders nothing.
  bool queryEvent(void* event) const override {
    if (!event) return true;
    const Clock clock = ((Event*)event)->clock;
    return gettid() == getpid() ? host_polls(clock) : has_run(clock);
  }

  void synchronizeEvent(void* event) const override {
    if (event) host_waits(Clock(((Event*)event)->clock), "event.synchronize");
  }

  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    const Event &first = *(Event*)start, &last = *(Event*)end;
    TORCH_CHECK(first.reached && last.reached, "Both events must be created with argument 'enable_timing=True'.");
    TORCH_CHECK(has_run(first.clock) && has_run(last.clock), "Both events must be completed before calculating elapsed time.");
    return std::chrono::duration<double, std::milli>(*last.reached - *first.reached).count();
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete (Event*)event; }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// As on a GPU, a seed gives other numbers than it does on the CPU.
struct Generator final : c10::GeneratorImpl {
  static constexpr uint64_t SALT = 0x5eed;
  at::Generator cpu = at::detail::createCPUGenerator();

  explicit Generator(int device) : GeneratorImpl(Device(SIM, device), SIM_KEYS) {}
  void set_current_seed(uint64_t seed) override { cpu.set_current_seed(seed ^ SALT); }
  uint64_t current_seed() const override { return cpu.current_seed() ^ SALT; }
  uint64_t seed() override { return cpu.seed() ^ SALT; }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override { cpu.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return cpu.unsafeGetGeneratorImpl()->get_state(); }

  Generator* clone_impl() const override {
    auto* copy = new Generator(device_.index());
    copy->cpu = cpu.clone();
    return copy;
  }
};

int or_current(DeviceIndex device) {
  return device < 0 ? device_now : device;
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return device_now; }
  void setCurrentDevice(DeviceIndex device) const override { device_now = device; }
  DeviceIndex exchangeDevice(DeviceIndex device) const override { return std::exchange(device_now, or_current(device)); }
  DeviceIndex maybeExchangeDevice(DeviceIndex device) const override { return exchangeDevice(device); }
  Device getDeviceFromPtr(void*) const override { return Device(SIM, device_now); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override { resize_storage(storage, bytes); }
  const at::Generator& getDefaultGenerator(DeviceIndex device) const override { return default_generator(device); }
  at::Generator getNewGenerator(DeviceIndex device) const override { return at::make_generator<Generator>(or_current(device)); }
};

}  // namespace

void register_device() {
  c10::SetAllocator(SIM, device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

int current_device() {
  return device_now;
}

int index_of(Device device) {
  return or_current(device.index());
}

int current_stream(int device) {
  return stream_now[device] ? stream_now[device] : device;
}

int number_of(Stream stream) {
  return stream.id() ? stream.id() : index_of(stream.device());
}

void mark_selected(int device) {
  is_selected[device] = true;
}

std::set<int> selected_devices() {
  std::set<int> devices;
  for (int device = 0; device < DEVICES; device++) {
    if (is_selected[device]) devices.insert(device);
  }
  return devices;
}

void forget_selected_devices() {
  for (auto& one : is_selected) one = false;
}

const at::Generator& default_generator(int device) {
  static auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (int index = 0; index < DEVICES; index++) all->push_back(at::make_generator<Generator>(index));
    return all;
  }();
  return generators->at(or_current(device));
}

at::Generator cpu_generator_behind(const at::Generator& generator) {
  auto type = generator.device().type();
  TORCH_CHECK(type == SIM, "Expected a 'sim' device type for generator but found '", type, "'");
  return generator.get<Generator>()->cpu;
}

}  // namespace sim
