#include "cli/drafter_choice.hpp"

#include "base/allowance.hpp"
#include "base/setting_error.hpp"
#include "cli/hub.hpp"
#include "cli/spec_options.hpp"
#include "drafter/checkpoint/spec.hpp"
#include "drafter/native/kernels.hpp"

namespace dspark::cli {
namespace {

constexpr std::string_view kForms =
    "hash, null, dspark:DIR_OR_HUB_ID, torch:DIR_OR_HUB_ID, python:MODULE:FACTORY or exec:PATH";
constexpr unsigned kMaxThreads = 1024;

}  // namespace

void DrafterChoice::declare(Flags& flags) {
  using std::chrono::seconds;
  flags.text("--drafter", "KIND", choice_, fmt::format("{} [hash]", kForms));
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
  const auto [kind, source] = kind_and_source();
  const bool is_built_in = kind == "hash" || kind == "null";
  const bool is_child = kind == "torch" || kind == "python" || kind == "exec";
  if (is_built_in ? choice_.find(':') != std::string::npos : source.empty() || (kind != "dspark" && !is_child)) {
    throw ConfigError(fmt::format("'{}' is not a drafter; --drafter is {}", printable(choice_), kForms));
  }
  refuse_flags_of_other_kinds(kind);
  if (reload_beside && !is_child) {
    throw ConfigError(fmt::format("--reload is for --drafter torch, python or exec, not {}; leave it out", kind));
  }
  if (choice_.empty())
    log::warn("no --drafter is given, so this serves `hash`, whose drafts are for tests and of no use to a model");
  if (is_built_in) return protocol::overlay(spec_);
  if (is_child) check_child(kind, source);
  if (kind == "dspark") native::choose_kernels(instruction_set_);
  if (kind == "python" || kind == "exec") return {};
  // The child shows a download's progress, and keeps it off the clock.
  if (kind == "torch" && checkpoint::is_hub_id(source) && !std::filesystem::exists(source)) return {};
  checkpoint::Checkpoint checkpoint(files());
  if (!checkpoint.is_on_hub()) checkpoint.open_weights();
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

void DrafterChoice::check_child(std::string_view kind, std::string_view source) const {
  child::check_idle_unload(idle_unload_);
  child::require_program(kind == "exec" ? std::string(source) : python_interpreter(python_));
  if (const auto [module, factory] = split_once(source, ':'); kind == "python" && (module.empty() || factory.empty())) {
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

std::pair<std::string_view, std::string_view> DrafterChoice::kind_and_source() const {
  return split_once(choice_.empty() ? "hash" : std::string_view(choice_), ':');
}

checkpoint::Source DrafterChoice::files() const {
  return {std::string(kind_and_source().second), target_, download_with(python_interpreter(python_))};
}

DrafterChoice::Loaded DrafterChoice::load(child::ChildOptions supervision) const {
  const auto [kind, source] = kind_and_source();
  if (kind == "hash") return {make_hash_drafter(protocol::overlay(spec_))};
  if (kind == "null") return {make_null_drafter(protocol::overlay(spec_))};
  if (kind == "dspark") return {make_native_drafter({files(), spec_, threads_, weights_, instruction_set_})};

  supervision.command = kind == "exec" ? std::vector{std::string(source)} : python_command();
  // It polls beside the data thread.
  supervision.spin = affordable_spin(supervision.spin, 2);
  supervision.given = spec_;
  supervision.load_timeout = load_timeout_;
  supervision.idle_unload = idle_unload_;
  auto drafter = std::make_unique<child::ChildDrafter>(std::move(supervision));
  child::Supervisor& supervisor = drafter->supervisor();
  return {std::move(drafter), &supervisor};
}

void DrafterChoice::refuse_flags_of_other_kinds(std::string_view kind) const {
  const auto only_for = [kind](bool given, std::string_view flag, std::string_view kinds) {
    if (!given || kinds.find(kind) != std::string_view::npos) return;
    throw ConfigError(fmt::format("{} is for --drafter {}, not {}; leave it out", flag, kinds, kind));
  };
  only_for(threads_ != 0, "--threads", "dspark or torch");
  only_for(!target_.empty(), "--target", "dspark or torch");
  only_for(weights_ != WeightFormat::bf16, "--weights", "dspark");
  only_for(!instruction_set_.empty(), "--isa", "dspark");
  only_for(!device_.empty(), "--device", "torch");
  only_for(!dtype_.empty(), "--dtype", "torch");
  only_for(!factory_options_.empty(), "--drafter-option", "python");
  only_for(idle_unload_ != Duration{}, "--idle-unload", "torch, python or exec");
}

std::vector<std::string> DrafterChoice::python_command() const {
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
