// The engine core. A step crosses into C++ and back as a few arrays, with no Python object per request.
#include "dspark/engine_core.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/binding/python_client.hpp"

namespace dspark::python {
namespace {

using Numbers = Array<const std::int64_t>;

class PythonCore {
 public:
  PythonCore(PythonClient& client, const EngineOptions& options)
      : client_(&client), core_(*PythonClient::Turn(client), options) {}

  /// Runs `call` with the sole use of the client and without the GIL. The client's own counts get the new outcomes.
  template <typename Call>
  void use(Call call) {
    const PythonClient::Turn turn(*client_);
    turn.require_open();
    const auto before = core_.figures().outcomes;
    without_gil([&] { call(core_); });
    for (std::size_t i = 0; i < before.size(); ++i) client_->count(i, core_.figures().outcomes[i] - before[i]);
  }

  /// For what does not touch the client, which may be closed.
  template <typename Call>
  auto read(Call call) {
    const PythonClient::Turn turn(*client_);
    return call(core_);
  }

  /// The one that Python was last told of.
  std::shared_ptr<const Projection> last_projection;

 private:
  PythonClient* client_;
  EngineCore core_;
};

EngineOptions engine_options(const nb::kwargs& given) {
  const auto count = [&](const char* name) { return whole<std::uint32_t, ConfigError>(given[name], name); };
  const auto bytes = [&](const char* name) { return whole<std::size_t, ConfigError>(given[name], name); };
  EngineOptions options{.max_requests = count("max_requests"),
                        .max_drafts = count("max_drafts"),
                        .vocab_size = count("vocab_size"),
                        .first_slot = whole<std::uint32_t>(given["first_slot"], "slot"),
                        .projected_rows = static_cast<bool>(nb::bool_(given["projected_rows"])),
                        .kv_block_size = count("kv_block_size"),
                        .row_cache_bytes = bytes("row_cache_bytes"),
                        .keep_memory = static_cast<bool>(nb::bool_(given["keep_memory"]))};
  if (!given["memory_bytes"].is_none()) options.memory_bytes = bytes("memory_bytes");
  if (!given["max_deadline_ms"].is_none()) {
    options.max_deadline = from_ms<std::chrono::microseconds>(given["max_deadline_ms"], "max_deadline_ms");
  }
  const auto count_or_none = [&](const char* name) {
    return given[name].is_none() ? std::nullopt : std::optional(count(name));
  };
  options.drafts = count_or_none("drafts");
  options.groups = count_or_none("groups");
  options.graph_requests = nb::cast<std::vector<std::uint32_t>>(given["graph_requests"]);
  if (!given["record"].is_none()) {
    options.recording = {nb::cast<std::string>(given["record"]), nb::cast<double>(given["record_share"]),
                         bytes("record_bytes")};
  }
  return options;
}

StepPlan plan_step(PythonCore& self, const Numbers& requests) {
  StepPlan plan;
  self.use([&](EngineCore& core) { plan = core.plan(span_of(requests)); });
  return plan;
}

void submit_step(PythonCore& self, const StepPlan& plan, const Numbers& requests, const Numbers& starts,
                 const Numbers& first_positions, const Numbers& rejected, const Numbers& anchors,
                 const Numbers& samples, const Numbers& seeds, const Numbers& kv_places,
                 const Array<const std::int32_t>& tokens, const Array<const std::uint8_t>& rows, nb::handle target_ms) {
  const TargetStep step{.requests = span_of(requests),
                        .starts = span_of(starts),
                        .first_positions = span_of(first_positions),
                        .rejected = span_of(rejected),
                        .anchors = span_of(anchors),
                        .samples = span_of(samples),
                        .seeds = span_of(seeds),
                        .kv_places = span_of(kv_places),
                        .tokens = span_of(tokens),
                        .rows = std::as_bytes(span_of(rows)),
                        .target_time = from_ms<std::chrono::nanoseconds>(target_ms, "target_ms")};
  self.use([&](EngineCore& core) { core.submit(plan, step); });
}

/// Fills in the arrays of a `Proposals`, which Python has made. A draft that was not drawn gets a certain distribution.
void collect_drafts(PythonCore& self, const Numbers& requests, const Array<std::int32_t>& counts,
                    const Array<std::int32_t>& ids, const Array<float>& chances, const Array<std::int32_t>& support,
                    const Array<float>& q) {
  const std::size_t columns = ids.shape(1);
  self.use([&](EngineCore& core) {
    core.collect(span_of(requests));
    std::int32_t width = 0;
    for (std::size_t i = 0; i < requests.size(); ++i) {
      const Proposal proposal = core.proposal(static_cast<std::uint32_t>(span_of(requests)[i]));
      width = std::max(width, static_cast<std::int32_t>(proposal.width));
      span_of(counts)[i] = static_cast<std::int32_t>(proposal.ids.size());
      std::ranges::copy(proposal.ids, &span_of(ids)[i * columns]);
      std::ranges::copy(proposal.chances, &span_of(chances)[i * columns]);
      if (support.size() == 0) continue;
      for (std::size_t draft = 0; draft < proposal.ids.size(); ++draft) {
        std::fill_n(&span_of(support)[(i * columns + draft) * kSupportSize], kSupportSize, proposal.ids[draft]);
      }
      std::ranges::copy(proposal.support, &span_of(support)[i * columns * kSupportSize]);
      std::ranges::copy(proposal.q, &span_of(q)[i * columns * kSupportSize]);
    }
    for (std::int32_t& count : span_of(counts)) count = std::max(count, width);
  });
}

std::optional<std::vector<std::int64_t>> take_lost_blocks(EngineCore& core) {
  LostRows lost = core.take_lost_rows();
  return lost.all ? std::nullopt : std::optional(std::move(lost.kv_blocks));
}

nb::tuple take_figures(EngineCore& core) {
  const EngineFigures figures = core.figures();
  core.reset_figures();
  const auto ms = [](std::chrono::duration<double, std::milli> time) { return time.count(); };
  const auto up_to_first_zero = [](const auto& counts) {
    return std::vector(counts.begin(), std::ranges::find(counts, 0U));
  };
  return nb::make_tuple(figures.outcomes, figures.no_slot, figures.out_of_range, figures.paused, figures.short_windows,
                        figures.verified_rounds, figures.verified_drafts, figures.accepted_drafts, figures.waits,
                        ms(figures.total_wait), ms(figures.longest_wait),
                        up_to_first_zero(figures.verified_by_position), up_to_first_zero(figures.accepted_by_position),
                        ms(figures.decode_time), ms(figures.undrafted_time));
}

nb::tuple memory_shares(const EngineCore& core) {
  const MemoryShares shares = core.memory();
  return nb::make_tuple(shares.slots, shares.window_bytes, shares.row_cache_bytes);
}

}  // namespace

void bind_engine_core(nb::module_& module) {
  nb::class_<StepPlan>(module, "StepPlan")
      .def_ro("needs_rows", &StepPlan::needs_rows)
      .def_ro("brings_drafts", &StepPlan::brings_drafts)
      .def_ro("groups", &StepPlan::groups);
  nb::class_<PythonCore>(module, "EngineCore")
      .def(
          "__init__",
          [](PythonCore* self, PythonClient& client, const nb::kwargs& given) {
            new (self) PythonCore(client, engine_options(given));
          },
          nb::keep_alive<1, 2>())
      .def("add_request",
           [](PythonCore& self, std::uint32_t request, std::int64_t prefill_tokens, const Numbers& kv_blocks,
              bool is_seeded, const Array<const std::int32_t>& tokens) {
             self.use([&](EngineCore& core) {
               core.add_request(request, {prefill_tokens, span_of(kv_blocks), is_seeded, span_of(tokens)});
             });
           })
      .def("remove_request",
           [](PythonCore& self, std::uint32_t request) {
             self.use([&](EngineCore& core) { core.remove_request(request); });
           })
      .def("set_kv_blocks",
           [](PythonCore& self, std::uint32_t request, const Numbers& kv_blocks) {
             self.use([&](EngineCore& core) { core.set_kv_blocks(request, span_of(kv_blocks)); });
           })
      .def("copy_kv_block", [](PythonCore& self, std::int64_t from,
                               std::int64_t to) { self.use([&](EngineCore& core) { core.copy_kv_block(from, to); }); })
      .def("take_lost_blocks", [](PythonCore& self) { return self.read(take_lost_blocks); })
      .def(
          "set_drafts",
          [](PythonCore& self, std::optional<std::uint32_t> drafts) {
            self.read([&](EngineCore& core) { core.set_drafts(drafts); });
          },
          nb::arg("drafts").none())
      .def("plan", plan_step)
      .def("new_projection",
           [](PythonCore& self) {
             return projection_if_new(self.read(std::mem_fn(&EngineCore::projection)), self.last_projection);
           })
      .def("submit", submit_step)
      .def("collect", collect_drafts)
      .def("finish_round", [](PythonCore& self) { self.use(std::mem_fn(&EngineCore::finish_round)); })
      .def("take_figures", [](PythonCore& self) { return self.read(take_figures); })
      .def("memory", [](PythonCore& self) { return self.read(memory_shares); });
}

}  // namespace dspark::python
