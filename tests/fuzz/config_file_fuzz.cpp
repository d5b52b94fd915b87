// A config file is refused in one line that names it, or sets only values that its flags allow.
#include "cli/config_file.hpp"
#include "fuzz.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace dspark;
  std::string name;
  std::string overruled = "the command line's";
  std::vector<std::string> listen = {"default"};
  unsigned slots = 4;
  bool off = false;
  int rdma = 0;
  std::chrono::milliseconds spin{500};
  cli::Flags flags;
  flags.text("--name", "", name, "");
  flags.text("--metrics", "", overruled, "");
  flags.list("--listen,--ofl", "", listen, "");
  flags.number("--max-slots", slots, "", 1, 256);
  flags.toggle("--no-rdma", off, "");
  flags.choice("--rdma", rdma, {{"auto", 0}, {"require", 1}}, "");
  flags.duration<std::chrono::milliseconds>("--spin-ms", spin, "");
  try {
    cli::apply_config_text({reinterpret_cast<const char*>(data), size}, "FILE", {&flags}, {flags.find("--metrics")});
  } catch (const ConfigError& refusal) {
    const std::string_view message = refusal.what();
    REQUIRE(message.starts_with("FILE") && message.find('\n') == std::string_view::npos);
  }
  REQUIRE(name.size() <= size && name.find_first_of({'\n', '\0'}) == std::string::npos);
  REQUIRE(overruled == "the command line's" && !listen.empty());
  REQUIRE(slots >= 1 && slots <= 256 && spin.count() >= 0 && spin <= std::chrono::hours{24});
  return 0;
}
