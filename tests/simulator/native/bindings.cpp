// The simulator as a module of Python.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "capacity.h"
#include "copies.h"
#include "device.h"
#include "findings.h"
#include "kernels.h"
#include "memory.h"
#include "nccl.h"

namespace sim {
namespace {

using c10::intrusive_ptr;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void listen(py::object hear) {
  if (hear.is_none()) return set_listener(nullptr);
  // The reference is never given back, since the listener is copied and dropped without the GIL.
  set_listener([hear = hear.release()](Finding kind, const std::string& what) {
    py::gil_scoped_acquire gil;
    hear(kind == Finding::Race ? "races" : kind == Finding::Wait ? "waits" : "collectives", what);
  });
}

// Unlike a wait for the device, this returns even if a collective never ends.
void settle() {
  Clock everything = clock_of_all_streams();
  if (catch_up(everything)) host_polls(everything);
  tell();
}

void bind_nccl(py::module_& module) {
  py::class_<Nccl, c10d::Backend, intrusive_ptr<Nccl>> nccl(module, "ProcessGroupNCCL");
  nccl.def(py::init([](py::object store, int rank, int size, intrusive_ptr<NcclOptions> options) {
    py::object gloo = py::module_::import("tests.simulator.nccl").attr("connect")(store, rank, size);
    return c10::make_intrusive<Nccl>(gloo.cast<intrusive_ptr<c10d::Backend>>(), options);
  }));
  nccl.def_property_readonly("options", [](const Nccl& self) { return self.options; });

  py::class_<NcclConfig>(nccl, "NCCLConfig")
      .def(py::init<>())
      .def_readwrite("blocking", &NcclConfig::blocking)
      .def_readwrite("cga_cluster_size", &NcclConfig::cga_cluster_size)
      .def_readwrite("min_ctas", &NcclConfig::min_ctas)
      .def_readwrite("max_ctas", &NcclConfig::max_ctas)
      .def_readwrite("split_share", &NcclConfig::split_share)
      .def_readwrite("net_name", &NcclConfig::net_name)
      .def("__copy__", [](const NcclConfig& self) { return self; })
      .def("__deepcopy__", [](const NcclConfig& self, py::dict) { return self; });

  py::class_<NcclOptions, c10d::Backend::Options, intrusive_ptr<NcclOptions>>(nccl, "Options")
      .def(py::init<bool>(), py::arg("is_high_priority_stream") = false)
      .def_readwrite("is_high_priority_stream", &NcclOptions::is_high_priority_stream)
      .def_readwrite("config", &NcclOptions::config)
      .def_readwrite("split_from", &NcclOptions::split_from)
      .def_readwrite("split_color", &NcclOptions::split_color)
      .def("__copy__", [](const NcclOptions& self) { return c10::make_intrusive<NcclOptions>(self); })
      .def("__deepcopy__", [](const NcclOptions& self, py::dict) { return c10::make_intrusive<NcclOptions>(self); });
}

}  // namespace

PYBIND11_MODULE(_simulator, module) {
  register_device();
  register_operators();
  bind_nccl(module);
  module.attr("DEVICES") = DEVICES;
  module.attr("FULL_CAPACITY") = FULL_CAPACITY;
  module.def("set_capacity", set_capacity);
  module.def("listen", listen);
  module.def("settle", settle, WithoutGil());
  module.def("exchange_patience", exchange_patience);
  module.def("default_generator", [](int device) { return at::Generator(default_generator(device)); });
  module.def("selected_devices", selected_devices);
  module.def("forget_selected_devices", forget_selected_devices);
  module.def("unwaited_collectives", unwaited_collectives);
  module.def("forget_unwaited_collectives", forget_unwaited_collectives);
  module.def("pinned_bytes", pinned_bytes);
}

}  // namespace sim
