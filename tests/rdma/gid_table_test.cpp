// GID tables of real cards, which Soft-RoCE cannot produce.
#include "transport/rdma/gid_table.hpp"

#include <gmock/gmock.h>

namespace dspark::transport {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

constexpr Ip kAddress = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF, 10, 0, 0, 1};
constexpr Ip kNeighbour = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF, 10, 0, 0, 2};
constexpr Ip kLinkLocal = {0xFE, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1};
constexpr GidType kV1 = GidType::roce_v1, kV2 = GidType::roce_v2;

RdmaPort port(std::string device, std::vector<GidEntry> gids, bool active = true) {
  return {.device = std::move(device), .active = active, .gids = std::move(gids)};
}

std::string refusal(const std::vector<RdmaPort>& ports, std::string_view device = {},
                    std::optional<std::uint32_t> index = {}) {
  try {
    choose_gid(ports, kAddress, device, index);
  } catch (const GidError& error) {
    return error.what() + describe_gids(ports);
  }
  return "it was not refused";
}

TEST(GidTable, TakesTheV2EntryOfTheAddressAcrossHoles) {
  const RdmaPort card =
      port("mlx5_1",
           {{0, kV1, kLinkLocal}, {1, kV2, kLinkLocal}, {3, kV2, kNeighbour}, {6, kV1, kAddress}, {9, kV2, kAddress}});
  const GidChoice choice = choose_gid({port("mlx5_0", {{1, kV2, kLinkLocal}}), card}, kAddress, {}, {});
  EXPECT_EQ(choice.port.device, "mlx5_1");
  EXPECT_EQ(choice.entry.index, 9U);
}

TEST(GidTable, RefusesRoceV1AndPrintsTheTable) {
  const std::vector ports = {port("mlx4_0", {{0, kV1, kLinkLocal}, {2, kV1, kAddress}})};
  EXPECT_EQ(refusal(ports),
            "10.0.0.1 has only a RoCE v1 GID; enable RoCE v2 on the device\n"
            "  mlx4_0 port 1 (up) GID 0: RoCE v1 fe80::1\n"
            "  mlx4_0 port 1 (up) GID 2: RoCE v1 10.0.0.1");
  EXPECT_FALSE(has_routable_gid(ports));
}

TEST(GidTable, RefusesLinkLocalEntriesAndPrintsTheTable) {
  const std::vector ports = {port("mlx5_0", {{0, kV1, kLinkLocal}, {1, kV2, kLinkLocal}}), port("mlx5_1", {}, false)};
  EXPECT_THAT(refusal(ports), AllOf(StartsWith("10.0.0.1 is in no RoCE v2 GID"), HasSubstr("GID 1: RoCE v2 fe80::1"),
                                    HasSubstr("mlx5_1 port 1 (down) has no GID")));
  EXPECT_FALSE(has_routable_gid(ports));
  EXPECT_TRUE(has_routable_gid({ports[0], port("mlx5_1", {{3, kV2, kNeighbour}})}));
}

TEST(GidTable, AnInfinibandGidIsNoRoceGid) {
  EXPECT_THAT(refusal({port("ibp1s0", {{0, GidType::infiniband, kAddress}})}), HasSubstr("is in no RoCE v2 GID"));
}

TEST(GidTable, PassesOverAPortThatIsDown) {
  const RdmaPort down = port("mlx5_0", {{3, kV2, kAddress}}, false);
  EXPECT_EQ(choose_gid({down, port("mlx5_1", {{5, kV2, kAddress}})}, kAddress, {}, {}).entry.index, 5U);
  EXPECT_THAT(refusal({down}), HasSubstr("mlx5_0 port 1, which is down"));
}

TEST(GidTable, ChecksTheDeviceAndTheIndexAgainstTheAddress) {
  const std::vector ports = {port("mlx5_0", {{2, kV1, kAddress}, {3, kV2, kAddress}, {5, kV2, kAddress}})};
  EXPECT_EQ(choose_gid(ports, kAddress, "mlx5_0", 5).entry.index, 5U);
  EXPECT_THAT(refusal(ports, "mlx5_1"), HasSubstr("is on mlx5_0, not on mlx5_1"));
  EXPECT_THAT(refusal(ports, {}, 2), HasSubstr("has GID index 3, not 2"));
}

TEST(GidTable, BlamesWhatIsWrongOnTheDeviceThatWasAskedFor) {
  const RdmaPort down = port("mlx5_0", {{3, kV2, kAddress}}, false);
  const RdmaPort other = port("mlx5_1", {{3, kV2, kAddress}});
  for (const std::vector<RdmaPort>& ports : {std::vector{down, other}, std::vector{other, down}}) {
    EXPECT_THAT(refusal(ports, "mlx5_0"), AllOf(HasSubstr("which is down"), Not(HasSubstr("not on"))));
  }
}

}  // namespace
}  // namespace dspark::transport
