// The reader of checkpoints, for the PyTorch drafter.
#include "drafter/checkpoint/checkpoint.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "base/setting_error.hpp"
#include "drafter/checkpoint/spec.hpp"
#include "python/binding/binding.hpp"

namespace dspark::python {
namespace {

using checkpoint::Checkpoint;

/// The attributes of `torch_drafter.config.Config`. A field that DeepSpec's config.json has takes its key's name.
std::string model_json(const checkpoint::Model& model) {
  constexpr std::array kMarkovNames = {"none", "vanilla", "gated", "rnn"};
  constexpr std::array kFamilyNames = {"block", "eagle3", "mtp", "multi_stream"};
  constexpr std::array kRowNormNames = {"none", "whole", "each_tap"};
  constexpr std::array kScoringNames = {"softmax", "sigmoid", "root_of_softplus"};
  const auto& [query_rank, key_rank, value_dim, output_rank, output_groups] = model.latent;
  const auto& [count, active, width, shared_width, scoring, groups, kept_groups, scale, limit] = model.experts;
  const auto& [streams, sinkhorn_rounds, epsilon, mixes_late] = model.streams;
  nlohmann::json layers = nlohmann::json::array();
  for (const auto& [sliding_window, causal] : model.layers) layers.push_back({sliding_window, causal});
  return nlohmann::json{
      {"hidden_size", model.hidden},
      {"intermediate_size", model.intermediate},
      {"num_hidden_layers", model.layers.size()},
      {"num_attention_heads", model.query_heads},
      {"num_key_value_heads", model.key_heads},
      {"head_dim", model.head_dim},
      {"vocab_size", model.vocab_size},
      {"draft_vocab_size", model.draft_vocab_size},
      {"block_size", model.block_size},
      {"first_row", model.first_row},
      {"mask_token_id", model.mask_token},
      {"target_layer_ids", model.taps},
      {"rms_norm_eps", model.norm_epsilon},
      {"layers", layers},
      {"window_moves", model.window_moves},
      {"attention_bias", model.attention_bias},
      {"score_scale", model.score_scale},
      {"value_norm", model.value_norm},
      {"rope_theta", model.rope_theta},
      {"rope_scales", model.rope_scales},
      {"rope_amplitude", model.rope_amplitude},
      {"gelu", model.activation == checkpoint::Activation::gelu},
      {"output_norms", model.output_norms},
      {"conv_length", model.conv_length},
      {"conv_group", model.conv_group},
      {"embedding_scale", model.embedding_scale},
      {"logit_scale", model.logit_scale},
      {"logit_cap", model.logit_cap},
      {"markov_head_type", kMarkovNames.at(static_cast<std::size_t>(model.markov))},
      {"markov_rank", model.markov_rank},
      {"selector_rank", model.selector_rank},
      {"selector_candidates", model.selector_candidates},
      {"enable_confidence_head", model.confidence_head},
      {"confidence_head_with_markov", model.confidence_reads_markov},
      {"family", kFamilyNames.at(static_cast<std::size_t>(model.family))},
      {"norm_offset", model.norm_offset},
      {"row_norm", kRowNormNames.at(static_cast<std::size_t>(model.row_norm))},
      {"norm_before_residual", model.norm_before_residual},
      {"feeds_back_normed", model.feeds_back_normed},
      {"blanks_first_token", model.blanks_first_token},
      {"output_bias", model.output_bias},
      {"head_norms", model.head_norms},
      {"gates_attention", model.gates_attention},
      {"rotary_dim", model.rotary_dim},
      {"scale_block", model.scale_block},
      {"latent",
       {{"query_rank", query_rank},
        {"key_rank", key_rank},
        {"value_dim", value_dim},
        {"output_rank", output_rank},
        {"output_groups", output_groups}}},
      {"experts",
       {{"total", count},
        {"active", active},
        {"width", width},
        {"shared_width", shared_width},
        {"scoring", kScoringNames.at(static_cast<std::size_t>(scoring))},
        {"groups", groups},
        {"kept_groups", kept_groups},
        {"scale", scale},
        {"limit", limit}}},
      {"streams",
       {{"total", streams}, {"sinkhorn_rounds", sinkhorn_rounds}, {"epsilon", epsilon}, {"mixes_late", mixes_late}}},
  }
      .dump();
}

template <typename Call>
void naming_the_option(const Call& call) {
  try {
    call();
  } catch (const SettingError& error) {
    throw ConfigError(fmt::format("{0} (see --{1}, or {1}= in Python)", error.what(), error.settings().front()));
  }
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  module.def("parse_config", [](std::string_view text) { return model_json(checkpoint::parse_config(text).model); });
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(
          "__init__",
          [](Checkpoint* self, const std::filesystem::path& drafter, const std::filesystem::path& target,
             nb::callable download, const std::optional<std::vector<std::int32_t>>& taps) {
            const auto fetch = [download = std::move(download)](const checkpoint::HubFile& file) {
              return nb::cast<std::optional<std::filesystem::path>>(
                  download(file.repository, file.commit, file.name, file.required));
            };
            naming_the_option([&] { new (self) Checkpoint({drafter, target, fetch, taps}); });
          },
          nb::arg("drafter"), nb::arg("target"), nb::arg("download"), nb::arg("taps").none())
      .def("borrow", [](Checkpoint& self) { naming_the_option([&] { self.borrow(); }); })
      .def("model_json", [](const Checkpoint& self) { return model_json(self.model()); })
      .def("spec_json",
           [](const Checkpoint& self, nb::handle given) {
             const PartialSpec partial = protocol::partial_spec_from_json(json_of(given));
             return protocol::spec_to_json(checkpoint::spec_for(self.model(), partial)).dump();
           })
      .def("fitted_spec_json",
           [](const Checkpoint& self, nb::handle given, std::size_t free_bytes, std::size_t position_bytes) {
             const PartialSpec partial = protocol::partial_spec_from_json(json_of(given));
             return protocol::spec_to_json(checkpoint::spec_for(self.model(), partial, {free_bytes, position_bytes}))
                 .dump();
           })
      .def("identity", [](const Checkpoint& self) { return to_hex(without_gil([&] { return self.identity(); })); })
      .def("draft_tokens", &Checkpoint::draft_tokens)
      .def("dtype", [](const Checkpoint& self, const std::string& name) { return self.stored(name).dtype; })
      .def("shape", [](const Checkpoint& self, const std::string& name) { return self.stored(name).shape; })
      .def("read", [](const Checkpoint& self, const std::string& name, const Array<std::uint8_t>& to) {
        const GilReleased released;
        self.read(name, std::as_writable_bytes(span_of(to)));
      });
}

}  // namespace dspark::python
