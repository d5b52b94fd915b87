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
  }
      .dump();
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  module.def("parse_config", [](std::string_view text) { return model_json(checkpoint::parse_config(text).model); });
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def("__init__",
           [](Checkpoint* self, const std::filesystem::path& drafter, const std::filesystem::path& target,
              nb::callable download) {
             new (self) Checkpoint({drafter, target, [download = std::move(download)](const checkpoint::HubFile& file) {
                                      return nb::cast<std::optional<std::filesystem::path>>(
                                          download(file.repository, file.commit, file.name, file.required));
                                    }});
           })
      .def("borrow",
           [](Checkpoint& self) {
             try {
               self.borrow();
             } catch (const SettingError& error) {
               throw ConfigError(fmt::format("{} (see --target, or target= in Python)", error.what()));
             }
           })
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
      .def("read", [](const Checkpoint& self, const std::string& name, const Array<std::uint8_t>& to) {
        const GilReleased released;
        self.read(name, std::as_writable_bytes(span_of(to)));
      });
}

}  // namespace dspark::python
