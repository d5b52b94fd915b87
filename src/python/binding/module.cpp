#include <nanobind/stl/optional.h>

#include "base/allowance.hpp"
#include "base/log.hpp"
#include "drafter/child/host.hpp"
#include "dspark/sampler.hpp"
#include "protocol/sampling.hpp"
#include "protocol/spec_fields.hpp"
#include "python/binding/python_drafter.hpp"

namespace dspark::python {
namespace {

template <typename Error>
void bind_error(nb::module_& module, const char* name, nb::handle base, const char* doc) {
  const nb::exception<Error> type(module, name, base);
  type.attr("__module__") = "dsparkd";
  type.attr("__doc__") = doc;
}

template <typename T>
std::span<T, kSupportSize> output_of(nb::handle value, std::string_view name, std::string_view dtype) {
  // A conversion would make a copy, and the caller would never see what was written.
  if (Array<T> array; nb::try_cast(value, array, false) && array.size() == kSupportSize) {
    return span_of(array).template first<kSupportSize>();
  }
  throw UsageError(fmt::format("{} must be a writable, contiguous array of {} {} values", name, kSupportSize, dtype));
}

std::optional<std::int32_t> sample_into(nb::handle logits, nb::handle key, nb::handle step_id, nb::handle position,
                                        nb::handle support_out, nb::handle q_out) {
  Array<const float> values;
  if (!nb::try_cast(logits, values) || values.ndim() != 1) {
    throw UsageError("logits must be an array of one dimension in the CPU's memory");
  }
  const Draw draw{whole<std::uint64_t>(key, "key"), whole<std::uint64_t>(step_id, "step_id"),
                  whole<std::int64_t>(position, "position")};
  return sample(span_of(values), draw, output_of<std::int32_t>(support_out, "support_out", "int32"),
                output_of<float>(q_out, "q_out", "float32"));
}

/// The random numbers that `sample` would use from `position` on, for a drafter that draws on a device.
void draw_tickets(std::uint64_t key, std::uint64_t step_id, std::int64_t position, const Array<std::int64_t>& out) {
  for (std::int64_t& ticket : span_of(out)) ticket = protocol::ticket({key, step_id, position++});
}

void bind_child(nb::module_& module) {
  module.def("report_config_error", [](std::uint64_t generation, std::string message) {
    child::send_report({.generation = generation, .kind = child::Report::Kind::config, .message = std::move(message)});
  });
  module.def("report_progress", [](std::uint64_t generation) {
    child::send_report({.event = child::Report::Event::progress, .generation = generation});
  });
  module.def("host_drafter", [](nb::object hosted, std::uint64_t generation, std::int64_t spin_ms) {
    PythonDrafter drafter(std::move(hosted));
    const GilReleased released;
    child::host_drafter(drafter, generation, std::chrono::milliseconds{spin_ms});
  });
}

void bind_log(nb::module_& module) {
  module.def("set_log_level", set_log_level);
  module.def("flush_log", log::flush, nb::call_guard<GilReleased>());
  module.def("log_failed_entry", [](std::uint32_t slot, nb::handle error) {
    static log::Limited log_failure(log::Level::error);
    log_failure("the drafter failed on slot {}: {}", slot, traceback_of(error));
  });
}

}  // namespace
}  // namespace dspark::python

NB_MODULE(_core, module) {
  using namespace dspark::python;
  // A drafter in a module's globals may well outlive this module, and that is no leak of the user's to be told about.
  nb::set_leak_warnings(false);
  bind_error<dspark::ConfigError>(module, "ConfigError", PyExc_Exception,
                                  "A setting, a file or the machine rules out what was asked.");
  bind_error<dspark::UsageError>(module, "UsageError", PyExc_ValueError,
                                 "The caller broke a rule of the interface. The call changed nothing.");
  module.def("sample", sample_into, nb::arg("logits"), nb::arg("key"), nb::arg("step_id"), nb::arg("position"),
             nb::arg("support_out"), nb::arg("q_out"),
             "Draws a token as sampled mode prescribes, and writes the distribution that it was drawn from.\n\n"
             "Gives None if a logit is NaN or +inf, all are -inf, or there are fewer than 32.");
  module.def("draw_tickets", draw_tickets, nb::arg("key"), nb::arg("step_id"), nb::arg("position"),
             nb::arg("out").noconvert());
  module.def("free_memory_bytes", [] { return dspark::memory_room().bytes; });
  bind_checkpoint(module);
  bind_child(module);
  bind_client(module);
  bind_drafter(module);
  bind_engine_core(module);
  bind_log(module);
  bind_server(module);
}
