#include "tools/replay.hpp"

#include <fmt/ranges.h>

#include <numeric>

#include "drafter/checkpoint/file.hpp"
#include "tools/progress_line.hpp"

namespace dspark::tools {
namespace {

/// Where each of the drafter's taps is in a recorded row.
std::vector<std::size_t> tap_columns(const RecordedRequest& request, const Geometry& geometry) {
  if (!geometry.taps.empty() && geometry.hidden != request.hidden) {
    throw ConfigError(
        fmt::format("its drafter reads a hidden size of {}, but the recording's is {}; is it for another target?",
                    geometry.hidden, request.hidden));
  }
  std::vector<std::size_t> columns;
  for (const std::int32_t tap : geometry.taps) {
    columns.push_back(std::ranges::find(request.taps, tap) - request.taps.begin());
    if (columns.back() < request.taps.size()) continue;
    throw ConfigError(
        fmt::format("its drafter needs the taps [{}], but [{}] were recorded; record with a drafter that has them",
                    fmt::join(geometry.taps, ", "), fmt::join(request.taps, ", ")));
  }
  return columns;
}

/// One request in a slot. It asks at the anchors of the drafter's own rounds, and at the engine's.
class Player {
 public:
  Player(const RecordedRequest& request, const Spec& spec, std::uint32_t slot)
      : request_(&request),
        spec_(&spec),
        file_(request.path),
        columns_(tap_columns(request, spec.geometry)),
        slot_(slot),
        anchor_pos_(request.rounds.front().anchor_pos),
        own_anchor_pos_(anchor_pos_),
        sent_end_(columns_.empty() ? 0 : request.rows.begin) {}

  /// Ask before any row is sent.
  [[nodiscard]] bool lacks_prompt() const {
    const std::int64_t first = std::max<std::int64_t>(0, anchor_pos_ - spec_->geometry.window);
    const auto tokens = std::span(request_->tokens).subspan(first, anchor_pos_ - first);
    return sent_end_ > first || (spec_->geometry.reads_tokens && std::ranges::count(tokens, engine::kUnknownToken) > 0);
  }

  /// The text has ended, or has left the drafter's positions or vocabulary.
  [[nodiscard]] bool is_done() const {
    return anchor_pos_ >= request_->rows.end || anchor_pos_ > spec_->max_model_len ||
           static_cast<std::uint32_t>(request_->tokens[anchor_pos_]) >= spec_->geometry.vocab_size;
  }

  /// Appends the rows up to the anchor.
  Ask next_ask(Client& client, std::uint32_t drafts) {
    const Range rows{std::max(sent_end_, anchor_pos_ - spec_->geometry.window), anchor_pos_};
    sent_end_ = anchor_pos_;
    const std::vector<std::byte> states = read_states(rows);
    const RowRun run{slot_, rows.begin, states, std::span(request_->tokens).subspan(rows.begin, rows.size())};
    client.append_batch({&run, 1});
    return {.slot = slot_, .anchor_token = request_->tokens[anchor_pos_], .wanted = static_cast<std::uint8_t>(drafts)};
  }

  void judge(std::span<const std::int32_t> drafts, Replayed& result) {
    const auto text = std::span(request_->tokens).subspan(anchor_pos_ + 1);
    const std::size_t standing = std::ranges::mismatch(drafts, text).in1 - drafts.begin();
    if (anchor_pos_ == own_anchor_pos_) {
      const bool ran_out_of_text = standing == text.size() && standing < drafts.size();
      if (!ran_out_of_text) result.own_rounds.add_round(drafts.size(), standing);
      own_anchor_pos_ += static_cast<std::int64_t>(standing) + 1;
    }
    const std::span rounds(request_->rounds);
    for (; next_round_ < rounds.size(); ++next_round_) {
      const engine::RecordedRound& round = rounds[next_round_];
      if (round.anchor_pos > anchor_pos_ && round.verified > 0) break;
      const std::size_t verified = std::min<std::size_t>(round.verified, drafts.size());
      result.engines_rounds.add_round(verified, std::min(standing, verified));
    }
    anchor_pos_ = own_anchor_pos_;
    if (next_round_ < rounds.size()) anchor_pos_ = std::min<std::int64_t>(anchor_pos_, rounds[next_round_].anchor_pos);
  }

 private:
  [[nodiscard]] std::vector<std::byte> read_states(Range rows) const {
    const std::size_t tap_bytes = request_->tap_bytes();
    std::vector<std::byte> states(rows.size() * columns_.size() * tap_bytes);
    for (std::size_t i = 0; i < rows.size() * columns_.size(); ++i) {
      const std::size_t row = rows.begin - request_->rows.begin + i / columns_.size();
      file_.read(request_->rows_offset + row * request_->row_bytes() + columns_[i % columns_.size()] * tap_bytes,
                 MutableBytes(states).subspan(i * tap_bytes, tap_bytes));
    }
    return states;
  }

  const RecordedRequest* request_;
  const Spec* spec_;
  checkpoint::File file_;
  std::vector<std::size_t> columns_;
  std::uint32_t slot_;
  /// The next to ask at, and the next of the drafter's own rounds.
  std::int64_t anchor_pos_;
  std::int64_t own_anchor_pos_;
  std::int64_t sent_end_;
  std::size_t next_round_ = 0;
};

class Playback {
 public:
  Playback(const Recording& recording, Client& client, const ReplayOptions& options)
      : waiting_(recording.requests),
        client_(&client),
        spec_(*client.spec()),
        drafts_(std::min(options.drafts.value_or(UINT8_MAX), spec_.geometry.num_spec)),
        players_(options.requests) {}

  Replayed run() {
    for (const RecordedRequest& request : waiting_) std::ignore = tap_columns(request, spec_.geometry);
    ProgressLine progress;
    while (step()) progress.show("{} requests to go", waiting_.size());
    if (result_.own_rounds.rounds() == 0) {
      throw ConfigError(
          "no round could be judged: the answers are too short, or beyond its drafter's positions or vocabulary");
    }
    result_.step_time = Latency(std::move(step_times_));
    result_.round_trip = Latency(std::move(round_trips_));
    return std::move(result_);
  }

 private:
  /// Null once there is no request left for the slot.
  Player* keep_playing(std::uint32_t slot) {
    std::optional<Player>& player = players_[slot];
    while (!player || player->is_done()) {
      if (waiting_.empty()) return nullptr;
      if (player) client_->release(slot);
      client_->admit(slot);
      Player& next = player.emplace(waiting_.front(), spec_, slot);
      waiting_ = waiting_.subspan(1);
      if (next.is_done()) continue;
      result_.short_prompts += next.lacks_prompt() ? 1 : 0;
      next.judge(draft_caught_up(*client_, next.next_ask(*client_, drafts_)).drafts.front().ids, result_);
    }
    return &*player;
  }

  bool step() {
    std::vector<Player*> playing;
    for (std::uint32_t slot = 0; slot < players_.size(); ++slot) {
      if (Player* player = keep_playing(slot)) playing.push_back(player);
    }
    if (playing.empty()) return false;
    std::vector<Ask> asks(playing.size());
    for (std::size_t i = 0; i < playing.size(); ++i) asks[i] = playing[i]->next_ask(*client_, drafts_);
    const Time began = Clock::now();
    const Round& round = client_->draft(asks);
    round_trips_.push_back(Clock::now() - began);
    step_times_.emplace_back(std::chrono::microseconds{round.worker_us});
    for (std::size_t i = 0; i < playing.size(); ++i) {
      if (round.drafts[i].outcome == Outcome::deferred) continue;
      require_drafts(*client_, {round.drafts.subspan(i, 1)});
      playing[i]->judge(round.drafts[i].ids, result_);
    }
    return true;
  }

  std::span<const RecordedRequest> waiting_;
  Client* client_;
  Spec spec_;
  std::uint32_t drafts_;
  std::vector<std::optional<Player>> players_;
  std::vector<Duration> step_times_;
  std::vector<Duration> round_trips_;
  Replayed result_;
};

}  // namespace

void Verdicts::add_round(std::size_t verified_drafts, std::size_t accepted_drafts) {
  verified.resize(std::max(verified.size(), verified_drafts));
  accepted.resize(verified.size());
  for (std::size_t place = 0; place < verified_drafts; ++place) ++verified[place];
  for (std::size_t place = 0; place < accepted_drafts; ++place) ++accepted[place];
}

double Verdicts::accepted_length() const {
  return 1 + std::accumulate(accepted.begin(), accepted.end(), 0.0) / static_cast<double>(rounds());
}

Replayed replay(const Recording& recording, const Remote& remote, const ReplayOptions& options) try {
  ClientOptions client_options = remote.client_options("dsparkd-replay");
  client_options.ask_for_spec = PartialSpec{.max_slots = options.requests};
  Client client(client_options);
  await_session(client, remote.timeout);
  Replayed result = Playback(recording, client, options).run();
  result.endpoint = remote.endpoint;
  return result;
} catch (const std::exception& error) {
  return {remote.endpoint, error.what()};
}

}  // namespace dspark::tools
