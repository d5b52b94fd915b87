// Every kind of scaling comes down to a factor on each pair's frequency, and one on the cosines and sines.
#include "drafter/checkpoint/rope.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "dspark/error.hpp"

namespace dspark::checkpoint {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

struct Rope {
  /// The objects that hold only RoPE's settings, and those together with the rest of the config.
  Keys own;
  Keys all;
  double theta;
  double head_dim;

  [[nodiscard]] double trained_length() const {
    const Setting original = all("original_max_position_embeddings");
    return original.given() ? original.positive() : all("max_position_embeddings").positive();
  }
};

template <typename Scale>
void set_scales(Model& model, const Scale& scale_of_pair) {
  for (std::size_t pair = 0; pair < model.rotary_dim / 2; ++pair) {
    const double scale = scale_of_pair(static_cast<double>(pair));
    if (std::isnan(scale) || scale > FLT_MAX) throw ConfigError("the RoPE settings give no finite frequencies");
    model.rope_scales.push_back(static_cast<float>(scale));
  }
}

double yarn_amplitude(const Keys& keys, double factor) {
  if (const Setting given = keys("attention_factor"); given.given()) return given.positive();
  const auto amplitude = [&](double weight) { return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor); };
  const Setting weight = keys("mscale");
  const Setting divisor = keys("mscale_all_dim");
  const bool both = weight.given() && divisor.given() && weight.value != 0 && divisor.value != 0;
  return std::min<double>(both ? amplitude(weight.positive()) / amplitude(divisor.positive()) : amplitude(1), FLT_MAX);
}

void read_yarn(const Rope& rope, Model& model) {
  const double factor = rope.own("factor").positive();
  const auto pair_that_turns = [&](double times) {
    return rope.head_dim * std::log(rope.trained_length() / (kTurn * times)) / (2 * std::log(rope.theta));
  };
  const double fast = pair_that_turns(rope.own("beta_fast").positive(32));
  const double slow = pair_that_turns(rope.own("beta_slow").positive(1));
  const bool truncate = rope.own("truncate").flag(true);
  const double low = std::max(truncate ? std::floor(fast) : fast, 0.0);
  const double high = std::min(truncate ? std::ceil(slow) : slow, rope.head_dim - 1);
  set_scales(model, [&](double pair) {
    return std::lerp(1.0, 1 / factor, std::clamp((pair - low) / (high == low ? 0.001 : high - low), 0.0, 1.0));
  });
  model.rope_amplitude = static_cast<float>(yarn_amplitude(rope.own, factor));
  if (const Setting weight = rope.own("mscale_all_dim"); model.latent.key_rank > 0 && weight.value != 0 && factor > 1) {
    const double sharpening = 1 + 0.1 * weight.positive(0) * std::log(factor);
    model.score_scale *= static_cast<float>(std::min<double>(sharpening * sharpening, FLT_MAX));
  }
}

void read_llama3(const Rope& rope, Model& model) {
  const double factor = rope.own("factor").positive();
  const double low = rope.own("low_freq_factor").positive();
  const double high = rope.own("high_freq_factor").positive();
  const double length = rope.trained_length();
  set_scales(model, [&](double pair) {
    const double turns = length * std::pow(rope.theta, -2 * pair / rope.head_dim) / kTurn;
    return std::lerp(1 / factor, 1.0, std::clamp((turns - low) / (high - low), 0.0, 1.0));
  });
}

void read_proportional(const Rope& rope, Model& model) {
  const double turning = std::floor(rope.all("partial_rotary_factor").positive(1) * rope.head_dim / 2);
  const double factor = rope.own("factor").positive(1);
  set_scales(model, [&](double pair) { return pair < turning ? 1 / factor : 0; });
}

std::vector<const Json*> rope_objects(const Keys& keys, bool per_layer_type) {
  std::vector<const Json*> objects;
  for (const Json* place : keys.places()) {
    for (const char* key : {"rope_parameters", "rope_scaling"}) {
      const Json& outer = member(*place, key);
      const Json& object = per_layer_type ? member(outer, "full_attention") : outer;
      if (object.is_null()) continue;
      if (!object.is_object() || std::any_of(object.begin(), object.end(), std::mem_fn(&Json::is_object))) {
        Setting{key, outer, outer}.refuse("one object for all layers");
      }
      objects.push_back(&object);
    }
  }
  return objects;
}

std::size_t rotary_dim(const Setting& share, const Packaging& packaging, const Model& model) {
  if (model.family == Family::block) return model.head_dim;
  const double part = share.positive(packaging.rotary_share);
  if (model.family == Family::eagle3 && part != 1)
    share.refuse("1, since EAGLE-3 with partial rotation is not supported");
  const auto entries = static_cast<std::size_t>(std::min(part, 1.0) * static_cast<double>(model.head_dim));
  if (part > 1 || entries == 0 || entries % 2 != 0) share.refuse("a share of head_dim that is a whole number of pairs");
  return entries;
}

}  // namespace

void read_rope(const Keys& keys, const Packaging& packaging, Model& model) {
  // Gemma has settings for each type of layer, and those of full layers count.
  const bool per_layer_type = packaging.has_gemma_layers;
  const Keys own(rope_objects(keys, per_layer_type));
  std::vector<const Json*> places = own.places();
  if (!per_layer_type) places.insert(places.end(), keys.places().begin(), keys.places().end());
  const Keys all(places);
  if (model.rotary_dim == 0) model.rotary_dim = rotary_dim(all("partial_rotary_factor"), packaging, model);
  const Rope rope{own, all, all("rope_theta").positive(packaging.rope_theta), static_cast<double>(model.rotary_dim)};
  model.rope_theta = static_cast<float>(rope.theta);
  if (own("rope_dim").given()) own("rope_dim").refuse("absent, since turning only a part of a head is not supported");

  // Without scaling, the trainers of block drafters ignore partial_rotary_factor and turn the whole head.
  const Setting type = own({"rope_type", "type"});
  if (!type.given() && own("factor").given()) type.refuse("given beside a factor in rope_scaling");
  if (!type.given() || type.value == "default") return;
  if (type.value == "proportional" && model.family == Family::block) return read_proportional(rope, model);
  if (type.value != "yarn" && type.value != "llama3") {
    type.refuse("default, yarn, llama3 or, for a block drafter, proportional; no other rope_scaling is supported");
  }
  if (const Setting part = all("partial_rotary_factor"); model.family == Family::block && part.positive(1) != 1) {
    part.refuse("1 beside a scaled RoPE");
  }
  type.value == "yarn" ? read_yarn(rope, model) : read_llama3(rope, model);
}

}  // namespace dspark::checkpoint
