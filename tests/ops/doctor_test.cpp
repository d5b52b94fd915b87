#include "ops/doctor.hpp"

#include <gtest/gtest.h>

namespace dspark::ops {
namespace {

using transport::GidType;
using transport::RdmaPort;

constexpr transport::Ip kAddress = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF, 10, 0, 0, 1};
constexpr transport::Ip kLinkLocal = {0xFE, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1};

class Doctor : public testing::Test {
 protected:
  /// A line for each finding that is not ok.
  [[nodiscard]] std::string complaints() const {
    std::string text;
    for (const auto& [subject, verdict, detail, fix] : examine_ports({port}, kAddress)) {
      if (verdict == Finding::Verdict::ok) continue;
      text.append(verdict == Finding::Verdict::warn ? "warn " : "fail ").append(subject).append(": ").append(fix) +=
          '\n';
    }
    return text;
  }

  RdmaPort port{.device = "mlx5_0",
                .mtu_bytes = 4096,
                .gids = {{0, GidType::roce_v2, kLinkLocal}, {3, GidType::roce_v2, kAddress}}};
};

TEST_F(Doctor, NamesTheGidOfAPortInOrder) {
  EXPECT_EQ(complaints(), "");
  EXPECT_EQ(examine_ports({port}, kAddress).back().detail, "it is GID 3 of mlx5_0 port 1");
}

TEST_F(Doctor, WarnsOfASmallMtu) {
  port.mtu_bytes = 1024;
  EXPECT_EQ(complaints(), "warn MTU: set an MTU of at least 4200 on the interface and the switches\n");
}

TEST_F(Doctor, BlamesTheLinkAndNotTheAddressOfAPortThatIsDown) {
  port.active = false;
  EXPECT_EQ(complaints(), "warn port state: bring its network interface up\nfail address: bring the link up\n");
}

TEST_F(Doctor, FailsAnAddressThatHasOnlyRoceV1) {
  port.gids[1].type = GidType::roce_v1;
  EXPECT_EQ(complaints(),
            "warn GID table: give its network interface an IP address, and enable RoCE v2\n"
            "fail address: enable RoCE v2 on the device\n");
}

TEST_F(Doctor, PointsInfinibandToRdmaCmAndRefusesIwarp) {
  port.gids = {{0, GidType::infiniband, kLinkLocal}};
  port.fabric = transport::Fabric::infiniband;
  EXPECT_EQ(complaints(), "warn address: connect with rdma:// on InfiniBand, at its IPoIB address\n");
  port.fabric = transport::Fabric::iwarp;
  EXPECT_EQ(
      complaints(),
      "warn port type: switch the card to RoCE, or use TCP\nfail address: use an address of the RDMA interface\n");
}

TEST_F(Doctor, DoesNotTakeEfaForInfiniband) {
  port.gids = {{0, GidType::infiniband, kLinkLocal}};
  port.fabric = transport::Fabric::other;
  EXPECT_EQ(complaints(), "warn port type: use TCP\nfail address: use an address of the RDMA interface\n");
  EXPECT_TRUE(transport::usable_devices({port}, "").empty());
}

}  // namespace
}  // namespace dspark::ops
