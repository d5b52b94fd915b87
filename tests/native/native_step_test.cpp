// What a step does that no client can see.
#include <gtest/gtest.h>

#include "drafter/native/kernels.hpp"
#include "drafter/native/native_drafter.hpp"
#include "support/allocations.hpp"

namespace dspark::native {
namespace {

struct Stored {
  checkpoint::Shape shape;
  std::vector<std::byte> bytes;
};
using TensorTable = std::map<std::string, Stored>;

TensorTable read_all(const std::filesystem::path& path) {
  const checkpoint::File file(path);
  std::vector<std::byte> content(file.size());
  file.read(0, content);
  const Bytes start = Bytes(content).first(checkpoint::data_offset(content, content.size()));
  TensorTable tensors;
  for (const auto& [name, stored] : checkpoint::parse_safetensors(start, content.size())) {
    const Bytes bytes = Bytes(content).subspan(stored.offset, stored.bytes);
    tensors[name] = {stored.shape, {bytes.begin(), bytes.end()}};
  }
  return tensors;
}

/// A case of a fixture as a batch: greedy in slot 0, and sampled in slot 1.
class Case {
 public:
  Case(const TensorTable& tensors, const std::string& key, const Geometry& geometry)
      : format_(RowFormat::of(geometry)),
        ids_(std::size_t{2} * geometry.num_spec),
        confidences_(ids_.size()),
        margins_(ids_.size()),
        support_(ids_.size() * kSupportSize),
        q_(support_.size()) {
    // One byte in, since the worker promises no alignment.
    const Stored& rows = tensors.at(key + ".rows");
    const auto count = static_cast<std::uint32_t>(rows.shape.front());
    std::vector<std::int32_t> tokens(count);
    if (format_.has_token) copy_bytes(tensors.at(key + ".token_ids").bytes, std::as_writable_bytes(std::span(tokens)));
    rows_.resize(1 + count * format_.row_bytes());
    format_.pack(rows.bytes, tokens, std::span(rows_).subspan(1));
    const std::int64_t first = load<std::int32_t>(tensors.at(key + ".first_position").bytes);
    entries_.fill({.range = {first, first + count},
                   .first_pos = first,
                   .anchor_pos = first + count,
                   .row_count = count,
                   .wanted = geometry.num_spec,
                   .anchor_token = load<std::int32_t>(tensors.at(key + ".anchor_token").bytes)});
    entries_[1].slot = 1;
    entries_[1].sample = 1;
  }

  Batch batch() {
    return {1, true, entries_, Bytes(rows_).subspan(1), {ids_, confidences_, margins_, support_, q_, failed_}, format_};
  }

 private:
  RowFormat format_;
  std::array<Entry, 2> entries_;
  std::vector<std::byte> rows_;
  std::vector<std::int32_t> ids_;
  std::vector<float> confidences_;
  std::vector<float> margins_;
  std::vector<std::int32_t> support_;
  std::vector<float> q_;
  std::array<std::uint8_t, 2> failed_{};
};

class NativeStep : public testing::TestWithParam<const char*> {};

TEST_P(NativeStep, DraftsFromUnalignedRowsAndAllocatesNothing) {
  NativeOptions options;
  const std::filesystem::path data = DSPARK_TEST_DATA;
  const std::filesystem::path folder =
      data / (exists(data / "families" / GetParam()) ? "families" : "checkpoints") / GetParam();
  options.source = {folder, folder / "target", {}};
  options.given.window = 512;  // More than any case has rows.
  options.threads = 1;         // So that every task runs where allocations are counted.
  const TensorTable tensors = read_all(folder / "cases.safetensors");

  for (const Kernels& kernels : runnable_kernels()) {
    options.instruction_set = kernels.name;
    const std::uint64_t before_load = test::allocations_on_this_thread();
    const std::unique_ptr<Drafter> drafter = make_native_drafter(options);
    ASSERT_GT(test::allocations_on_this_thread(), before_load) << "allocations are not being counted";
    const Geometry geometry = drafter->spec().geometry;

    for (const auto& [name, expected] : tensors) {
      if (!name.ends_with(".draft_ids")) continue;
      const std::string key = name.substr(0, name.find('.'));
      SCOPED_TRACE(key + " on " + options.instruction_set);
      Case inputs(tensors, key, geometry);
      const Batch batch = inputs.batch();
      const std::uint64_t before_step = test::allocations_on_this_thread();
      drafter->step(batch);
      EXPECT_EQ(test::allocations_on_this_thread(), before_step);

      EXPECT_EQ(batch.results.failed[0] + batch.results.failed[1], 0);
      const Bytes margins = tensors.at(key + ".margins").bytes;
      for (std::size_t i = 0; i < geometry.num_spec; ++i) {
        EXPECT_EQ(batch.results.ids[i], load<std::int32_t>(expected.bytes, 4 * i));
        EXPECT_NEAR(batch.results.margins[i], load<float>(margins, 4 * i), 0.01);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, NativeStep,
                         testing::Values("vanilla", "gated", "rnn", "dflash", "bias_plainconf", "deepspec_gemma4",
                                         "lfm2_dspark", "specforge_yarn", "speculators_dspark", "zlab_sliding",
                                         "zlab_dflash2_scaled", "speculators_eagle31", "qwen35_mtp"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace dspark::native
