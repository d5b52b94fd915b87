#include "dspark/server.hpp"

#include <nanobind/stl/vector.h>

#include "base/fork_guard.hpp"
#include "python/binding/python_drafter.hpp"
#include "server/exit.hpp"

namespace dspark::python {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

/// `names` are those of the enumerators, in order.
template <typename Enum>
Enum choice(nb::handle value, std::string_view option, const std::vector<std::string_view>& names) {
  std::string known;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (std::string_view given; nb::try_cast(value, given) && given == names[i]) return static_cast<Enum>(i);
    known += fmt::format("{}{}", i == 0 ? "" : ", ", names[i]);
  }
  throw ConfigError(fmt::format("{} is {}; give one of {}", option, nb::repr(value).c_str(), known));
}

template <typename Status>
Status status_named(nb::handle value, std::string_view option, Status last) {
  std::vector<std::string_view> names;
  for (int i = 1; i <= static_cast<int>(last); ++i) names.push_back(to_string(static_cast<Status>(i)));
  return static_cast<Status>(1 + choice<int>(value, option, names));
}

template <typename T>
std::optional<T> optional_whole(const nb::kwargs& given, const char* name) {
  return given[name].is_none() ? std::nullopt : std::optional(whole<T, ConfigError>(given[name], name));
}

ServerOptions server_options(const nb::kwargs& given) {
  const auto text = [&](const char* name) { return text_of(given[name], name); };
  ServerOptions options{
      .name = text("name"),
      .network = {.listen = nb::cast<std::vector<std::string>>(given["listen"]),
                  .allow = nb::cast<std::vector<std::string>>(given["allow"]),
                  .tcp_io = choice<TcpIo>(given["tcp_io"], "tcp_io", {"auto", "uring", "sockets"}),
                  .rdma = choice<RdmaUse>(given["rdma"], "rdma", {"auto", "require", "off"}),
                  .rdma_device = text("rdma_device"),
                  .gid_index = optional_whole<std::uint32_t>(given, "gid_index"),
                  .traffic_class = whole<std::uint8_t, ConfigError>(given["traffic_class"], "traffic_class"),
                  .max_connections = optional_whole<std::uint32_t>(given, "max_connections"),
                  .spin = from_ms<milliseconds>(given["spin_ms"], "spin_ms"),
                  .key_file = text("key_file"),
                  .service_level = whole<std::uint8_t, ConfigError>(given["service_level"], "service_level")},
      .cpu = optional_whole<unsigned>(given, "cpu"),
      .status_file = text("status_file"),
      .metrics = text("metrics"),
      .max_engines = whole<std::uint32_t, ConfigError>(given["max_engines"], "max_engines"),
      .metrics_allow = nb::cast<std::vector<std::string>>(given["metrics_allow"])};
  if (const nb::object timeout = given["step_timeout_ms"]; !timeout.is_none()) {
    options.step_timeout = from_ms<milliseconds>(timeout, "step_timeout_ms");
    if (options.step_timeout.count() == 0) throw ConfigError("step_timeout_ms is 0; give None for no watchdog");
    options.on_drafter_dead = server::exit_for_failed_drafter;
  }
  return options;
}

/// A Python function that the data thread may call and drop. What it raises is printed and goes no further.
class Callback {
 public:
  explicit Callback(nb::object function)
      : function_(function.release().ptr(), [](PyObject* released) {
          const Gil held;
          Py_DECREF(released);
        }) {}

  void operator()(const SeenEntry& seen) const {
    guarded([&](nb::handle function) {
      function(seen.step_id, seen.slot, seen.generation, seen.first_pos, seen.row_count, seen.anchor_token,
               seen.anchor_pos, seen.new_generation, seen.need_draft, seen.resync);
    });
  }

  void operator()(std::vector<std::byte>& reply) const {
    guarded([&](nb::handle function) {
      const nb::bytearray edited(reply.data(), reply.size());
      function(edited);
      const auto* start = static_cast<const std::byte*>(edited.data());
      reply.assign(start, start + edited.size());
    });
  }

 private:
  template <typename Call>
  void guarded(Call call) const {
    const Gil held;
    try {
      call(function_.get());
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(nb::handle(function_.get()));
    }
  }

  std::shared_ptr<PyObject> function_;
};

Faults faults_of(const nb::kwargs& given) {
  const Times times = nb::bool_(given["once"]) ? Times::once : Times::always;
  const auto has = [&](const char* name) { return !given[name].is_none(); };
  const auto refusal = [&](const char* name) {
    return has(name) ? Faults::Refusal{times, status_named(given[name], name, FrameStatus::unsupported_op)}
                     : Faults::Refusal{};
  };
  Faults faults{.delay = from_ms<microseconds>(given["delay_ms"], "delay_ms"),
                .hello = refusal("hello_status"),
                .step = refusal("step_status"),
                .drop = nb::bool_(given["drop"]) ? times : Times::never};
  if (has("entry_status")) {
    faults.entry = {times, status_named(given["entry_status"], "entry_status", EntryStatus::internal),
                    optional_whole<std::uint32_t>(given, "slot")};
  }
  if (has("edit_reply")) faults.edit_reply = Callback(given["edit_reply"]);
  if (has("on_entry")) faults.on_entry = Callback(given["on_entry"]);
  return faults;
}

/// The GIL guards `server_`. It is released only to start and to stop, when the server waits for the drafter.
class PythonServer {
 public:
  PythonServer(nb::object hosted, const nb::kwargs& given)
      : drafter_(std::make_unique<PythonDrafter>(std::move(hosted))) {
    const ServerOptions options = server_options(given);
    const GilReleased released;
    server_ = std::make_unique<Server>(options, *drafter_);
  }
  PythonServer(const PythonServer&) = delete;
  PythonServer& operator=(const PythonServer&) = delete;
  ~PythonServer() { stop(); }

  Server& open() {
    if (fork_guard_.is_in_child()) throw UsageError("this worker was made before a fork, and runs in the parent");
    if (!server_) throw UsageError("the worker is closed");
    return *server_;
  }

  void close() {
    if (Gil::on_foreign_thread()) throw UsageError("a drafter cannot close a worker; leave that to another thread");
    stop();
  }

 private:
  void stop() {
    const auto drafter = std::move(drafter_);
    auto server = std::move(server_);
    // A forked copy has none of the threads, and shares the sockets with its parent.
    if (fork_guard_.is_in_child()) std::ignore = server.release();
    const GilReleased released;
    server.reset();
  }

  std::unique_ptr<PythonDrafter> drafter_;
  std::unique_ptr<Server> server_;
  ForkGuard fork_guard_;
};

}  // namespace

void bind_server(nb::module_& module) {
  nb::class_<PythonServer>(module, "Server")
      .def(nb::init<nb::object, const nb::kwargs&>())
      .def("close", &PythonServer::close)
      .def("port", [](PythonServer& self) { return self.open().port(); })
      .def("metrics_port", [](PythonServer& self) { return self.open().metrics_port(); })
      .def("endpoints", [](PythonServer& self) { return self.open().endpoints(); })
      .def("stats", [](PythonServer& self) { return self.open().stats(); })
      .def("start_draining", [](PythonServer& self) { self.open().drain({}); })
      .def("inject", [](PythonServer& self, const nb::kwargs& given) {
        Faults faults = faults_of(given);
        self.open().inject(std::move(faults));
      });
}

}  // namespace dspark::python
