// What the parts of `dsparkd._core` share. The module is private: the package's Python code is its only caller.
#pragma once

#include <fmt/format.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <unistd.h>

#include <chrono>
#include <limits>
#include <span>

#include "dspark/error.hpp"
#include "protocol/spec_json.hpp"

namespace dspark::python {

namespace nb = nanobind;

void bind_checkpoint(nb::module_& module);
void bind_client(nb::module_& module);
void bind_drafter(nb::module_& module);
void bind_engine_core(nb::module_& module);
void bind_server(nb::module_& module);

/// Lets other threads run Python while it lives.
class GilReleased {
 public:
  GilReleased() = default;
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // An interpreter that is exiting unwinds its daemon threads here, which would abort the process.
      for (;;) ::pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

template <typename Call>
auto without_gil(Call call) {
  const GilReleased released;
  return call();
}

template <typename T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

template <typename T>
std::span<T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}

/// Unlike nanobind's own conversion, it names the value that does not fit.
template <typename T, typename Error = UsageError>
T whole(nb::handle value, std::string_view name) {
  if (T result{}; nb::try_cast(value, result)) return result;
  throw Error(fmt::format("{} is {}; give a whole number from {} to {}", name, nb::repr(value).c_str(),
                          std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
}

/// A path may have bytes that are not UTF-8.
inline std::string text_of(nb::handle value, std::string_view name) {
  if (const nb::object encoded = nb::steal(PyUnicode_EncodeFSDefault(value.ptr())); encoded.is_valid()) {
    const auto bytes = nb::borrow<nb::bytes>(encoded);
    return {bytes.c_str(), bytes.size()};
  }
  PyErr_Clear();
  throw ConfigError(fmt::format("{} is {}; give a string", name, nb::repr(value).c_str()));
}

inline nlohmann::json json_of(nb::handle text) { return nlohmann::json::parse(nb::cast<std::string>(text)); }
inline Spec spec_of(nb::handle json_text) { return protocol::spec_from_json(json_of(json_text)); }

/// A span of time that Python gives in milliseconds.
template <typename Unit>
Unit from_ms(nb::handle value, std::string_view name) {
  constexpr double kDayMs = 86'400'000;
  if (double ms = 0; nb::try_cast(value, ms) && ms >= 0 && ms <= kDayMs) {
    return std::chrono::ceil<Unit>(std::chrono::duration<double, std::milli>(ms));
  }
  throw ConfigError(fmt::format("{} is {}; give a number from 0 to {}", name, nb::repr(value).c_str(), kDayMs));
}

}  // namespace dspark::python
