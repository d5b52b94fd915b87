#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "protocol/hello.hpp"
#include "protocol/step_reply.hpp"
#include "protocol/window.hpp"

namespace dspark::protocol {
namespace {

template <typename T>
bool same_bytes(std::span<T> left, std::span<T> right) {
  return std::ranges::equal(std::as_bytes(left), std::as_bytes(right));
}

/// Each seed gives a geometry, a valid request and a valid reply to it.
class Codec : public testing::TestWithParam<unsigned> {
 protected:
  std::uint32_t between(std::uint32_t lowest, std::uint32_t highest) {
    return std::uniform_int_distribution(lowest, highest)(random);
  }

  std::vector<std::byte> make_request() {
    const std::uint32_t count = between(1, geometry.max_slots);
    step.head = {.step_id = random(),
                 .entry_count = static_cast<std::uint16_t>(count),
                 .flags = static_cast<std::uint16_t>(sampled ? kSampled : between(0, kMargins)),
                 .row_bytes = static_cast<std::uint32_t>(geometry.row_bytes())};
    for (std::uint32_t i = 0; i < count; ++i) {
      const std::uint32_t rows = between(0, geometry.window);
      const std::int64_t first_pos = between(0, 1000);
      step.entries[i] = {.slot = static_cast<std::uint8_t>(count - 1 - i),
                         .flags = static_cast<std::uint8_t>(i == 0 ? kNeedDraft : between(0, 7)),
                         .n_out = static_cast<std::uint8_t>(sampled ? 0 : between(0, 9)),
                         .generation = between(0, ~0U),
                         .first_pos = first_pos,
                         .row_count = rows,
                         .anchor_pos = first_pos + rows};
      step.records[i] = {.seed = between(0, ~0U), .mask = between(0, 1)};
      step.head.row_count += rows;
    }
    if (between(0, 1) == 0) {
      step.head.flags |= kHasReleases;
      step.released.insert(between(0, geometry.max_slots - 1));
    }
    std::vector<std::byte> body(max_step_prefix_bytes(geometry.max_slots));
    body.resize(write_step_prefix(step, body) + std::size_t{step.head.row_count} * step.head.row_bytes);
    return body;
  }

  std::vector<std::byte> make_reply() {
    make_request();
    reply.head = {step.head.step_id, step.head.entry_count, static_cast<std::uint16_t>(geometry.num_spec),
                  static_cast<std::uint32_t>(step.head.flags & ~kHasReleases)};
    for (std::size_t i = 0; i < step.size(); ++i) {
      const StepEntry& asked = step.entries[i];
      const std::uint32_t wanted = asked.drafts_wanted(geometry.num_spec);
      const bool partial = wanted > 0 && is_partial(asked.row_count, asked.anchor_pos, geometry.window);
      reply.entries[i] = {partial ? EntryStatus::partial_window : EntryStatus::ok,
                          static_cast<std::uint16_t>(asked.row_count), asked.generation};
      reply.masks[i] = sampled && wanted > 0 ? step.records[i].mask : 0;
      const Results out = reply.drafts_of(i);
      for (std::size_t j = 0; j < wanted; ++j) {
        out.ids[j] = static_cast<std::int32_t>(between(0, geometry.vocab_size - kSupportSize));
        out.confidences[j] = static_cast<float>(between(0, 8)) / 8;
        if (reply.masks[i] == 0) continue;
        const auto support = out.support.subspan(j * kSupportSize, kSupportSize);
        std::iota(support.begin(), support.end(), out.ids[j]);
        out.q[j * kSupportSize] = 1;
      }
    }
    return written_reply();
  }

  std::vector<std::byte> written_reply() {
    std::vector<std::byte> body(reply_limit_bytes(geometry));
    body.resize(write_step_reply(reply, body));
    return body;
  }

  std::string_view fault_of(Bytes body) { return parse_step_reply(body, step, geometry, parsed_reply); }

  std::mt19937_64 random{GetParam()};
  bool sampled = GetParam() % 2 == 0;
  Geometry geometry{.hidden = between(1, 9),
                    .taps = std::vector<std::int32_t>(between(1, 7), 3),
                    .window = between(1, 8),
                    .num_spec = between(1, 7),
                    .vocab_size = between(40, 99),
                    .noise_token = 0,
                    .max_slots = between(1, GetParam() % 10 < 2 ? kMaxExtendedSlots : kMaxSlots),
                    .max_rows = 2048};
  StepRequest step;
  StepRequest parsed_step;
  StepReply reply{geometry};
  StepReply parsed_reply{geometry};
};

TEST_P(Codec, ARequestComesBackAsWrittenWithItsRowsInPlace) {
  const auto body = make_request();
  ASSERT_EQ(parse_step(body, geometry, {sampled, true, geometry.row_bytes()}, parsed_step), FrameStatus::ok);
  EXPECT_TRUE(same_bytes(bytes_of(parsed_step.head), bytes_of(step.head)));
  EXPECT_TRUE(same_bytes<StepEntry>(parsed_step.entries, step.entries));
  EXPECT_TRUE(!sampled || same_bytes<SampleRecord>(parsed_step.records, step.records));
  EXPECT_EQ(parsed_step.released, step.released);
  EXPECT_EQ(parsed_step.rows.data(), body.data() + step.head.rows_offset);
  EXPECT_EQ(parsed_step.rows.size(), step.head.row_count * geometry.row_bytes());
}

TEST_P(Codec, ARequestOfAnyOtherLengthOrModeIsMalformed) {
  auto body = make_request();
  EXPECT_EQ(parse_step(body, geometry, {!sampled, true, geometry.row_bytes()}, parsed_step), FrameStatus::malformed);
  for (std::size_t size = 0; size < body.size(); ++size) {
    ASSERT_EQ(parse_step(Bytes(body).first(size), geometry, {sampled, true, geometry.row_bytes()}, parsed_step),
              FrameStatus::malformed)
        << size;
  }
  body.emplace_back();
  EXPECT_EQ(parse_step(body, geometry, {sampled, true, geometry.row_bytes()}, parsed_step), FrameStatus::malformed);
}

TEST_P(Codec, AReplyComesBackAsWritten) {
  ASSERT_EQ(fault_of(make_reply()), "");
  const Results sent = reply.drafts.view(0, step.size(), sampled);
  const Results got = parsed_reply.drafts.view(0, step.size(), sampled);
  EXPECT_TRUE(same_bytes(got.ids, sent.ids) && same_bytes(got.confidences, sent.confidences));
  EXPECT_TRUE(same_bytes(got.support, sent.support) && same_bytes(got.q, sent.q));
}

TEST_P(Codec, ACutReplyIsRefusedAndSoIsASampledOneWithAFlippedBit) {
  auto body = make_reply();
  for (int trial = 0; trial < 50; ++trial) {
    const std::size_t at = random() % body.size();
    EXPECT_NE(fault_of(Bytes(body).first(at)), "") << at;
    const auto bit = static_cast<std::byte>(1U << between(0, 7));
    body[at] ^= bit;
    EXPECT_TRUE(!sampled || !fault_of(body).empty()) << at;
    body[at] ^= bit;
  }
}

TEST_P(Codec, AValueOutOfRangeIsRefused) {
  make_reply();
  const Results first = reply.drafts_of(0);
  const auto refused_with = [&](auto& field, auto value) {
    const auto before = std::exchange(field, value);
    const bool refused = !fault_of(written_reply()).empty();
    field = before;
    return refused;
  };
  EXPECT_FALSE(refused_with(first.confidences[0], 1.0F));
  EXPECT_TRUE(refused_with(first.confidences[0], 1.01F));
  EXPECT_TRUE(refused_with(first.confidences[0], std::numeric_limits<float>::quiet_NaN()));
  EXPECT_TRUE(refused_with(first.ids[0], -1));
  EXPECT_TRUE(refused_with(first.ids[0], static_cast<std::int32_t>(geometry.vocab_size)));
  EXPECT_TRUE(refused_with(reply.entries[0].generation, step.entries[0].generation + 1));
  EXPECT_EQ(refused_with(first.margins[0], -1.0F), reply.has_margins());
}

TEST_P(Codec, AHelloIsAcceptedByItsOwnSpecAndNoOther) {
  const Spec spec{.geometry = geometry, .offers_sampling = true};
  const Mode mode = sampled ? Mode::sampled : Mode::greedy;
  const auto hello = make_hello(spec, mode, "test", kManySlots);
  EXPECT_EQ(judge_hello(hello, {spec}), FrameStatus::ok);
  EXPECT_EQ(describe_mismatch(make_hello_reply({spec}, "worker", read_hello(hello)), spec, mode), "");

  Spec other = spec;
  ++other.geometry.taps[random() % geometry.taps.size()];
  EXPECT_EQ(judge_hello(hello, {other}), FrameStatus::config_mismatch);
  other.markov_identity[random() % other.markov_identity.size()] = 1;
  EXPECT_EQ(judge_hello(hello, {other}), FrameStatus::identity_mismatch);
  EXPECT_NE(describe_mismatch(make_hello_reply({other}, "worker", read_hello(hello)), spec, mode), "");
}

INSTANTIATE_TEST_SUITE_P(Seeds, Codec, testing::Range(0U, 100U));

}  // namespace
}  // namespace dspark::protocol
