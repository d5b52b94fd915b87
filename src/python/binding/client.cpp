#include <nanobind/stl/optional.h>
#include <sys/syscall.h>

#include "client/background_thread.hpp"
#include "python/binding/python_client.hpp"

namespace dspark::python {
namespace {

using std::chrono::microseconds;

/// Leaves it pending, so that its handler runs once the client is free again.
bool ctrl_c_is_pending() {
  // Only the main thread runs handlers, and any other may be stopped for good when it asks for the GIL.
  if (::syscall(SYS_gettid) != ::getpid()) return false;
  const nb::gil_scoped_acquire held;
  if (PyOS_InterruptOccurred() == 0) return false;
  PyErr_SetInterrupt();
  return true;
}

ClientOptions client_options(const nb::kwargs& given) {
  const auto time = [&](const char* name) { return from_ms<microseconds>(given[name], name); };
  const bool asks = given["spec_json"].is_none();
  return {.endpoint = text_of(given["endpoint"], "endpoint"),
          .spec = asks ? Spec{} : spec_of(given["spec_json"]),
          .mode = nb::bool_(given["sampled"]) ? Mode::sampled : Mode::greedy,
          .want_margins = static_cast<bool>(nb::bool_(given["want_margins"])),
          .name = text_of(given["name"], "name"),
          .deadline = time("deadline_ms"),
          .bulk_deadline = time("bulk_deadline_ms"),
          .connect_timeout = time("connect_timeout_ms"),
          .spin = time("spin_ms"),
          .ask_for_spec =
              asks ? std::optional(protocol::partial_spec_from_json(json_of(given["fields_json"]))) : std::nullopt,
          .key_file = text_of(given["key_file"], "key_file"),
          .pool = static_cast<bool>(nb::bool_(given["pool"])),
          .is_interrupted = ctrl_c_is_pending,
          .take_over = static_cast<bool>(nb::bool_(given["take_over"]))};
}

std::vector<Ask> asks_of(const nb::iterable& given) {
  std::vector<Ask> asks;
  for (const nb::handle ask : given) {
    const nb::object anchor = ask.attr("anchor_token");
    const nb::object seed = ask.attr("seed");
    asks.push_back({whole<std::uint32_t>(ask.attr("slot"), "slot"),
                    anchor.is_none() ? std::nullopt : std::optional(whole<std::int32_t>(anchor, "anchor_token")),
                    whole<std::uint8_t>(ask.attr("wanted"), "wanted"),
                    whole<std::uint8_t>(ask.attr("verified"), "verified"),
                    static_cast<bool>(nb::bool_(ask.attr("sample"))),
                    seed.is_none() ? std::nullopt : std::optional(whole<std::int64_t>(seed, "seed")),
                    static_cast<bool>(nb::bool_(ask.attr("awaited")))});
  }
  return asks;
}

/// Copies, since the client's own arrays last only until the next round.
nb::object to_python(PythonClient& self, const Round* round) {
  if (round == nullptr) return nb::none();
  self.count(*round);
  const auto copy = [](auto values) { return nb::bytearray(values.data(), values.size_bytes()); };
  nb::list all;
  for (const Drafts& drafts : round->drafts) {
    all.append(nb::make_tuple(to_string(drafts.outcome), copy(drafts.ids), copy(drafts.confidences),
                              copy(drafts.margins), copy(drafts.support), copy(drafts.q), drafts.window_rows,
                              round->worker_us));
  }
  return all;
}

using Turn = PythonClient::Turn;

std::uint32_t slot_of(nb::handle slot) { return whole<std::uint32_t>(slot, "slot"); }

nb::tuple wait_ready(PythonClient& self, nb::handle timeout_ms) {
  const auto timeout = from_ms<microseconds>(timeout_ms, "the timeout");
  const ClientStatus status = without_gil([&] { return Turn(self)->wait_ready(timeout); });
  return nb::make_tuple(status.connected, status.disabled, status.detail, status.last_failure);
}

void set_deadlines(PythonClient& self, nb::handle deadline_ms, nb::handle bulk_deadline_ms) {
  Turn(self)->set_deadlines(from_ms<microseconds>(deadline_ms, "deadline_ms"),
                            from_ms<microseconds>(bulk_deadline_ms, "bulk_deadline_ms"));
}

void append(PythonClient& self, nb::handle slot, nb::handle first_pos, const Array<const std::uint8_t>& rows,
            const Array<const std::int32_t>& tokens) {
  const RowRun run{slot_of(slot), whole<std::int64_t>(first_pos, "first_pos"), std::as_bytes(span_of(rows)),
                   span_of(tokens)};
  Turn(self)->append_batch({&run, 1});
}

nb::tuple resume(PythonClient& self, nb::handle slot, nb::handle anchor_pos) {
  const Resumption resumption = Turn(self)->resume(slot_of(slot), whole<std::int64_t>(anchor_pos, "anchor_pos"));
  return nb::make_tuple(resumption.anchored, resumption.prefill_from);
}

nb::object draft(PythonClient& self, const nb::iterable& given) {
  const std::vector<Ask> asks = asks_of(given);
  const Turn client(self);
  return to_python(self, without_gil([&] { return &client->draft(asks); }));
}

void submit(PythonClient& self, const nb::iterable& given) {
  const std::vector<Ask> asks = asks_of(given);
  without_gil([&] { Turn(self)->submit(asks); });
}

nb::object poll(PythonClient& self) {
  const Turn client(self);
  return to_python(self, client->poll());
}

nb::object wait(PythonClient& self) {
  const Turn client(self);
  return to_python(self, without_gil([&] { return &client->wait(); }));
}

std::optional<std::string> spec_json(PythonClient& self) {
  const Turn client(self);
  const Spec* spec = without_gil([&] { return client->spec(); });
  return spec != nullptr ? std::optional(protocol::spec_to_json(*spec).dump()) : std::nullopt;
}

nb::object new_projection(PythonClient& self) {
  return projection_if_new(Turn(self)->projection(), self.last_projection);
}

nb::list outcome_counts(const PythonClient& self) {
  nb::list counts;
  for (const std::uint64_t count : self.outcome_counts()) counts.append(count);
  return counts;
}

/// Gives whether no worker can tell, the spec as JSON or None, and why there is none.
nb::tuple wait_for_offer(client::BackgroundThread& fetcher, nb::handle timeout_ms) {
  const Time deadline = Clock::now() + from_ms<microseconds>(timeout_ms, "the timeout");
  const auto [offer, disabled, detail] = without_gil([&] { return fetcher.await(deadline); });
  return nb::make_tuple(
      disabled, offer ? std::optional(protocol::spec_to_json(offer->spec_for_one_engine()).dump()) : std::nullopt,
      detail);
}

}  // namespace

nb::object projection_if_new(const std::shared_ptr<const Projection>& projection,
                             std::shared_ptr<const Projection>& last) {
  if (std::exchange(last, projection) == projection) return nb::none();
  if (!projection) return nb::tuple();
  const nb::capsule owner(new std::shared_ptr(projection),
                          [](void* share) noexcept { delete static_cast<std::shared_ptr<const Projection>*>(share); });
  const std::size_t hidden = projection->norm.size();
  return nb::make_tuple(nb::ndarray<nb::numpy, const std::uint16_t>(
                            projection->matrix.data(), {hidden, projection->matrix.size() / hidden}, owner),
                        nb::ndarray<nb::numpy, const float>(projection->norm.data(), {hidden}, owner),
                        projection->epsilon);
}

PythonClient::PythonClient(const nb::kwargs& given) {
  const ClientOptions options = client_options(given);
  const GilReleased released;
  client_ = std::make_unique<Client>(options);
}

void PythonClient::close() {
  const Turn turn(*this);
  const GilReleased released;
  client_.reset();
}

void bind_client(nb::module_& module) {
  nb::class_<client::BackgroundThread>(module, "OfferFetcher")
      .def("__init__",
           [](client::BackgroundThread* self, nb::handle endpoint, nb::handle key_file) {
             // Member by member: GCC 12 frees a string twice if a designated initializer throws.
             ClientOptions options;
             options.endpoint = text_of(endpoint, "endpoint");
             options.key_file = text_of(key_file, "key_file");
             new (self) client::BackgroundThread(options);
             self->seek_offer();
           })
      .def("wait", wait_for_offer);
  nb::class_<PythonClient> type(module, "Client");
  bind_batches(type);
  type.def(nb::init<const nb::kwargs&>())
      .def("spec_json", spec_json)
      .def("prefer_projected_rows", [](PythonClient& self) { return Turn(self)->prefer_projected_rows(); })
      .def("new_projection", new_projection)
      .def("outcome_counts", outcome_counts)
      .def("close", &PythonClient::close)
      .def("wait_ready", wait_ready)
      .def("set_deadlines", set_deadlines)
      .def("admit", [](PythonClient& self, nb::handle slot) { Turn(self)->admit(slot_of(slot)); })
      .def("release", [](PythonClient& self, nb::handle slot) { Turn(self)->release(slot_of(slot)); })
      .def("append", append)
      .def("resume", resume)
      .def("draft", draft)
      .def("submit", submit)
      .def("poll", poll)
      .def("wait", wait)
      .def("worker_stats", [](PythonClient& self) { return without_gil([&] { return Turn(self)->worker_stats(); }); });
}

}  // namespace dspark::python
