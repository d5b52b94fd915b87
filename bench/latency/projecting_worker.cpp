// A worker with the rows of DeepSeek's 4B drafter, which offers a projection and drafts zeros. Prints its port.
#include <unistd.h>

#include <iostream>

#include "dspark/server.hpp"

namespace {

class ProjectingDrafter final : public dspark::Drafter {
 public:
  [[nodiscard]] dspark::Spec spec() const override { return {geometry_}; }
  [[nodiscard]] dspark::Projection row_projection() const override { return {1, norm_, matrix_}; }
  void step(const dspark::Batch& /*batch*/) override {}

 private:
  dspark::Geometry geometry_{.hidden = 2560, .taps = {37, 38, 39, 40, 41}};
  std::vector<float> norm_ = std::vector<float>(geometry_.hidden);
  std::vector<std::uint16_t> matrix_ = std::vector<std::uint16_t>(geometry_.hidden * geometry_.row_bytes() / 2);
};

}  // namespace

int main() {
  ProjectingDrafter drafter;
  const dspark::Server server({.network = {.listen = {"127.0.0.1:0"}}}, drafter);
  std::cout << R"({"port": )" << server.port() << '}' << std::endl;
  ::pause();
}
