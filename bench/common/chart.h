// Line charts as SVG.
#pragma once

#include <array>
#include <string>
#include <vector>

namespace bench {

struct Series {
  std::string name;
  std::vector<std::array<double, 2>> points;
};

struct Panel {
  std::string x_label;
  std::string y_label;
  std::vector<Series> series;  ///< The same names in every panel.
};

/// The panels side by side, with one legend. Any bytes may appear in the texts.
std::string line_chart(const std::string& title, const std::vector<Panel>& panels);

}  // namespace bench
