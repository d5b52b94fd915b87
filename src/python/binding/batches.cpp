// The client's batch path: a whole round crosses into C++ and back as a few arrays, with no Python object per request.
#include "python/binding/python_client.hpp"

namespace dspark::python {
namespace {

/// A row for each field, and a column for each request.
using Table = nb::ndarray<const std::int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

template <typename T>
T narrowed(std::int64_t value, std::string_view name) {
  if (std::in_range<T>(value)) return static_cast<T>(value);
  throw UsageError(fmt::format("{} has {}; give whole numbers from {} to {}", name, value,
                               std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
}

void append_batch(PythonClient& self, const Array<const std::uint8_t>& rows, const Array<const std::int32_t>& tokens,
                  const Table& table) {
  constexpr std::size_t kSlots = 0, kFirstPos = 1, kFirstRows = 2, kRowCounts = 3;
  const std::size_t row_bytes = rows.shape(1);
  std::vector<RowRun> runs(table.shape(1));
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const std::size_t first = narrowed<std::uint32_t>(table(kFirstRows, i), "first_rows");
    const std::size_t count = narrowed<std::uint32_t>(table(kRowCounts, i), "row_counts");
    if (first + count > rows.shape(0)) {
      throw UsageError(
          fmt::format("request {} needs the rows up to {}, but there are {}", i, first + count, rows.shape(0)));
    }
    runs[i] = {
        narrowed<std::uint32_t>(table(kSlots, i), "slots"), table(kFirstPos, i),
        std::as_bytes(span_of(rows)).subspan(first * row_bytes, count * row_bytes),
        tokens.size() == rows.shape(0) ? span_of(tokens).subspan(first, count) : std::span<const std::int32_t>{}};
  }
  without_gil([&] { PythonClient::Turn(self)->append_batch(runs); });
}

std::vector<Ask> asks_in(const Table& table) {
  constexpr std::size_t kSlots = 0, kAnchorTokens = 1, kWanted = 2, kVerified = 3, kSample = 4, kAwaited = 5,
                        kSeeds = 6;
  std::vector<Ask> asks(table.shape(1));
  for (std::size_t i = 0; i < asks.size(); ++i) {
    const auto anchor = narrowed<std::int32_t>(table(kAnchorTokens, i), "anchor_tokens");
    asks[i] = {narrowed<std::uint32_t>(table(kSlots, i), "slots"),
               anchor == -1 ? std::nullopt : std::optional(anchor),
               narrowed<std::uint8_t>(table(kWanted, i), "wanted"),
               narrowed<std::uint8_t>(table(kVerified, i), "verified"),
               table(kSample, i) != 0,
               table.shape(0) > kSeeds ? std::optional(table(kSeeds, i)) : std::nullopt,
               table(kAwaited, i) != 0};
  }
  return asks;
}

/// Copies one of each request's arrays to the start of its row in `to`, which Python has made and zeroed.
template <typename T>
void gather(const Round& round, std::span<const T> Drafts::*values, nb::handle to) {
  const std::span<T> all = span_of(nb::cast<Array<T>>(to, false));
  const std::size_t width = all.size() / round.drafts.size();
  for (std::size_t i = 0; i < round.drafts.size(); ++i) {
    const std::span<const T> from = round.drafts[i].*values;
    std::copy_n(from.begin(), std::min(from.size(), width), all.subspan(i * width).begin());
  }
}

/// Fills in the arrays of a `BatchDrafts`, and gives the worker's time.
std::uint32_t draft_batch(PythonClient& self, const Table& table, const nb::tuple& arrays) {
  constexpr std::size_t kOutcomes = 0, kWindowRows = 1, kIds = 2, kConfidences = 3, kMargins = 4, kSupport = 5, kQ = 6;
  const std::vector<Ask> asks = asks_in(table);
  const PythonClient::Turn client(self);
  const Round& round = *without_gil([&] { return &client->draft(asks); });
  self.count(round);
  const auto outcomes = span_of(nb::cast<Array<std::uint8_t>>(arrays[kOutcomes], false));
  const auto window_rows = span_of(nb::cast<Array<std::int32_t>>(arrays[kWindowRows], false));
  for (std::size_t i = 0; i < asks.size(); ++i) {
    outcomes[i] = static_cast<std::uint8_t>(round.drafts[i].outcome);
    window_rows[i] = static_cast<std::int32_t>(round.drafts[i].window_rows);
  }
  gather(round, &Drafts::ids, arrays[kIds]);
  gather(round, &Drafts::confidences, arrays[kConfidences]);
  gather(round, &Drafts::margins, arrays[kMargins]);
  gather(round, &Drafts::support, arrays[kSupport]);
  gather(round, &Drafts::q, arrays[kQ]);
  return round.worker_us;
}

}  // namespace

void bind_batches(nb::class_<PythonClient>& type) {
  type.def("append_batch", append_batch).def("draft_batch", draft_batch);
}

}  // namespace dspark::python
