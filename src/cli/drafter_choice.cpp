#include "cli/drafter_choice.hpp"

#include <fmt/ranges.h>

#include "base/allowance.hpp"
#include "base/setting_error.hpp"
#include "cli/hub.hpp"
#include "cli/spec_options.hpp"
#include "drafter/checkpoint/spec.hpp"
#include "drafter/lookup.hpp"
#include "drafter/native/kernels.hpp"

namespace dspark::cli {
namespace {

constexpr unsigned kMaxThreads = 1024;

/// What a kind of drafter has, which decides the flags that it takes.
enum Trait : unsigned { kInChild = 1, kCheckpoint = 2, kNative = 4, kTorch = 8, kFactory = 16 };

/// "a, b or c".
std::string one_of(const std::vector<std::string>& words) {
  if (words.size() == 1) return words.front();
  return fmt::format("{} or {}", fmt::join(words.begin(), words.end() - 1, ", "), words.back());
}

}  // namespace

struct DrafterChoice::Kind {
  std::string_view name;
  /// What follows the colon. Empty if nothing does.
  std::string_view source;
  unsigned traits = 0;
  /// Null if it runs in a child.
  std::unique_ptr<Drafter> (*make)(const DrafterChoice& choice) = nullptr;
  /// For a kind with no checkpoint and no child.
  Spec (*spec)(const PartialSpec& given) = [](const PartialSpec& given) { return protocol::overlay(given); };

  [[nodiscard]] bool has(unsigned trait) const { return (traits & trait) != 0; }
};

std::span<const DrafterChoice::Kind> DrafterChoice::kinds() {
  using Self = const DrafterChoice&;
  static constexpr std::array<Kind, 7> kKinds = {{
      {"hash", "", 0, [](Self self) { return make_hash_drafter(protocol::overlay(self.spec_)); }},
      {"null", "", 0, [](Self self) { return make_null_drafter(protocol::overlay(self.spec_)); }},
      {"lookup", "", 0, [](Self self) { return make_lookup_drafter(self.spec_); }, lookup_spec},
      {"dspark", "DIR_OR_HUB_ID", kCheckpoint | kNative,
       [](Self self) {
         return make_native_drafter({self.files(), self.spec_, self.threads_, self.weights_, self.instruction_set_});
       }},
      {"torch", "DIR_OR_HUB_ID", kInChild | kCheckpoint | kTorch},
      {"python", "MODULE:FACTORY", kInChild | kFactory},
      {"exec", "PATH", kInChild},
  }};
  return kKinds;
}

std::string DrafterChoice::forms() {
  std::vector<std::string> forms;
  for (const Kind& kind : kinds())
    forms.push_back(fmt::format("{}{}{}", kind.name, kind.source.empty() ? "" : ":", kind.source));
  return one_of(forms);
}

std::optional<std::string> DrafterChoice::checkpoint_in(std::string_view choice) {
  const auto [name, source] = split_once(choice, ':');
  const auto found = std::ranges::find(kinds(), name, &Kind::name);
  return found != kinds().end() && found->has(kCheckpoint) ? std::optional(std::string(source)) : std::nullopt;
}

const DrafterChoice::Kind& DrafterChoice::kind() const {
  if (choice_.empty()) return kinds().front();
  for (const Kind& kind : kinds()) {
    if (kind.source.empty() ? choice_ == kind.name : split_once(choice_, ':').first == kind.name && !source().empty())
      return kind;
  }
  throw ConfigError(fmt::format("'{}' is not a drafter; --drafter is {}", printable(choice_), forms()));
}

void DrafterChoice::declare(Flags& flags) {
  using std::chrono::seconds;
  flags.text("--drafter", "KIND", choice_, fmt::format("{} [hash]", forms()));
  flags.add({"--drafter-option", "KEY=VALUE", "python: a keyword argument for the factory; repeatable",
             [this](const std::string& value) {
               if (value.starts_with('=') || value.find('=') == std::string::npos) throw ConfigError("write KEY=VALUE");
               factory_options_.push_back(value);
             },
             Flag::Kind::repeatable});
  flags.text("--target", "DIR_OR_HUB_ID", target_, "dspark, torch: the model whose tables the drafter borrows");
  declare_spec(flags, spec_);
  flags.number("--threads", threads_, "dspark, torch: threads for the model; 0 for every core", 0, kMaxThreads);
  flags.choice("--weights", weights_,
               {{"bf16", WeightFormat::bf16}, {"int8", WeightFormat::int8}, {"int4", WeightFormat::int4}},
               "dspark: how the weights are held");
  flags.text("--isa", "avx512|avx2|neon|baseline", instruction_set_, "dspark: the instruction set [the best]");
  flags.text("--device", "NAME", device_, "torch: cpu, cuda or cuda:N [cpu]");
  flags.text("--dtype", "NAME", dtype_, "torch: float32 or bfloat16");
  flags.text("--python", "PATH", python_, "torch, python, hub ids: the interpreter [$DSPARKD_PYTHON, else python3]");
  flags.duration<seconds>("--load-timeout-s", load_timeout_, "How long a child may take to load", 0.001);
  flags.duration<seconds>("--idle-unload", idle_unload_, "End the child after N seconds with no engine; 0 for never");
}

std::optional<Spec> DrafterChoice::check(bool reload_beside) const {
  const Kind& chosen = kind();
  refuse_flags_of_other_kinds(chosen, reload_beside);
  if (choice_.empty())
    log::warn("no --drafter is given, so this serves `hash`, whose drafts are for tests and of no use to a model");
  if (chosen.has(kInChild)) check_child(chosen);
  if (chosen.has(kNative)) native::choose_kernels(instruction_set_);
  if (!chosen.has(kCheckpoint)) return chosen.has(kInChild) ? std::nullopt : std::optional(chosen.spec(spec_));
  // A child fetches from the hub by itself, and shows the progress.
  if (chosen.has(kInChild) && checkpoint::is_hub_id(source()) && !std::filesystem::exists(source())) return {};
  checkpoint::Checkpoint checkpoint(files());
  if (!checkpoint.is_on_hub()) checkpoint.open_weights();
  if (chosen.has(kNative)) checkpoint.require_native();
  return checkpoint::spec_for(checkpoint.model(), spec_);
}

Spec DrafterChoice::most_lenient_spec() const {
  Spec spec;
  spec.offers_sampling = false;
  Geometry& geometry = spec.geometry;
  geometry.hidden = geometry.max_rows = 1;
  geometry.taps = {0};
  geometry.vocab_size = std::numeric_limits<std::int32_t>::max();
  geometry.noise_token = 0;
  geometry.max_slots = kMaxExtendedSlots;
  return protocol::overlay(spec_, spec);
}

void DrafterChoice::check_child(const Kind& chosen) const {
  child::check_idle_unload(idle_unload_);
  child::require_program(child_command().front());
  if (const auto [module, name] = split_once(source(), ':'); chosen.has(kFactory) && (module.empty() || name.empty())) {
    throw ConfigError(fmt::format("'{}' is not of the form python:MODULE:FACTORY", printable(choice_)));
  }
  if (!dtype_.empty() && dtype_ != "float32" && dtype_ != "bfloat16") {
    throw SettingError({"dtype"}, fmt::format("dtype {} is not supported; use float32 or bfloat16", printable(dtype_)));
  }
  if (!device_.empty() && device_ != "cpu" && split_once(device_, ':').first != "cuda") {
    throw SettingError({"device"},
                       fmt::format("device {} is not available; use cpu, cuda or cuda:N", printable(device_)));
  }
}

checkpoint::Source DrafterChoice::files() const {
  return {std::string(source()), target_, download_with(python_interpreter(python_)), spec_.taps};
}

DrafterChoice::Loaded DrafterChoice::load(child::ChildOptions supervision) const {
  if (kind().make != nullptr) return {kind().make(*this)};
  supervision.command = child_command();
  // The child and the data thread both poll, so polling takes two cores.
  supervision.spin = affordable_spin(supervision.spin, 2);
  supervision.given = spec_;
  supervision.load_timeout = load_timeout_;
  supervision.idle_unload = idle_unload_;
  auto drafter = std::make_unique<child::ChildDrafter>(std::move(supervision));
  child::Supervisor& supervisor = drafter->supervisor();
  return {std::move(drafter), &supervisor};
}

void DrafterChoice::refuse_flags_of_other_kinds(const Kind& chosen, bool reload_beside) const {
  const auto only_for = [&](Trait trait, std::string_view flag, bool given) {
    if (!given || chosen.has(trait)) return;
    std::vector<std::string> names;
    for (const Kind& other : kinds()) {
      if (other.has(trait)) names.emplace_back(other.name);
    }
    throw ConfigError(fmt::format("{} is for --drafter {}, not {}; leave it out", flag, one_of(names), chosen.name));
  };
  only_for(kCheckpoint, "--threads", threads_ != 0);
  only_for(kCheckpoint, "--target", !target_.empty());
  only_for(kNative, "--weights", weights_ != WeightFormat::bf16);
  only_for(kNative, "--isa", !instruction_set_.empty());
  only_for(kTorch, "--device", !device_.empty());
  only_for(kTorch, "--dtype", !dtype_.empty());
  only_for(kFactory, "--drafter-option", !factory_options_.empty());
  only_for(kInChild, "--idle-unload", idle_unload_ != Duration{});
  only_for(kInChild, "--reload", reload_beside);
}

std::vector<std::string> DrafterChoice::child_command() const {
  if (!kind().has(kTorch | kFactory)) return {std::string(source())};
  std::vector<std::string> command = {python_interpreter(python_), "-m", "dsparkd._child", choice_};
  for (const std::string& option : factory_options_) command.push_back("--option=" + option);
  if (!target_.empty()) command.push_back("--target=" + target_);
  if (!device_.empty()) command.push_back("--device=" + device_);
  if (!dtype_.empty()) command.push_back("--dtype=" + dtype_);
  // PyTorch counts the cores, and knows of no quota.
  if (threads_ != 0 || cpu_quota())
    command.push_back(fmt::format("--threads={}", threads_ != 0 ? threads_ : usable_cores()));
  return command;
}

}  // namespace dspark::cli
