#include "cli/flags.hpp"

#include <algorithm>

namespace dspark::cli {
namespace {

bool parse_truth(std::string word) {
  std::transform(word.begin(), word.end(), word.begin(), [](unsigned char letter) { return std::tolower(letter); });
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  throw ConfigError("give true or false");
}

}  // namespace

std::vector<std::string> split_list(std::string_view text) {
  std::vector<std::string> items;
  while (!text.empty()) {
    const auto [item, rest] = split_once(text, ',');
    items.emplace_back(trimmed(item));
    text = rest;
  }
  return items;
}

std::string flag_for(std::string_view setting) {
  std::string name = fmt::format("--{}", setting);
  for (char& letter : name) letter = letter == '_' ? '-' : static_cast<char>(std::tolower(letter & 0xFF));
  return name;
}

const Flag* Flags::find(const std::string& name) const {
  for (const Flag& flag : all_) {
    if (std::ranges::count(split_list(flag.names), name) > 0) return &flag;
  }
  return nullptr;
}

Flag& Flags::text(std::string names, std::string value_name, std::string& target, const std::string& help) {
  return add({std::move(names), std::move(value_name), with_default(help, target),
              [&target](const std::string& value) { target = value; }});
}

void Flags::list(std::string names, std::string value_name, std::vector<std::string>& target, const std::string& help) {
  add({std::move(names), std::move(value_name), with_default(help, target.empty() ? "" : target.front()),
       [&target, is_first = true](const std::string& value) mutable {
         const std::vector<std::string> items = split_list(value);
         if (items.empty()) throw ConfigError("give a value, or leave it out");
         if (std::exchange(is_first, false)) target.clear();
         target.insert(target.end(), items.begin(), items.end());
       },
       Flag::Kind::repeatable});
}

void Flags::toggle(std::string names, bool& target, std::string help) {
  add({std::move(names), "", std::move(help), [&target](const std::string& value) { target = parse_truth(value); },
       Flag::Kind::toggle});
}

std::string Flags::with_default(const std::string& help, const std::string& value) {
  return help.empty() || value.empty() ? help : fmt::format("{} [{}]", help, value);
}

}  // namespace dspark::cli
