#include "common/chart.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <sstream>
#include <tuple>

namespace bench {
namespace {

constexpr double kWidth = 420;
constexpr double kHeight = 300;
constexpr double kLeft = 65;
constexpr double kTop = 45;
constexpr std::array kColors = {"#000000", "#d55e00", "#0072b2", "#009e73", "#cc79a7",
                                "#e69f00", "#56b4e9", "#7f3fbf", "#888888"};

/// The bytes of the character at the start of `rest`, or 0 if XML cannot hold it.
std::size_t character_bytes(std::string_view rest) {
  const auto lead = static_cast<unsigned char>(rest[0]);
  const auto bytes = static_cast<std::size_t>(std::countl_one(lead));
  if (bytes == 0) return lead < ' ' ? 0 : 1;
  if (bytes == 1 || bytes > std::min<std::size_t>(4, rest.size())) return 0;
  unsigned code = lead & (0x7FU >> bytes);
  for (std::size_t i = 1; i < bytes; ++i) {
    if ((rest[i] & 0xC0) != 0x80) return 0;
    code = code << 6 | (rest[i] & 0x3F);
  }
  const bool allowed = bytes == 2   ? code >= 0x80
                       : bytes == 3 ? code >= 0x800 && code < 0xFFFE && code >> 11 != 0x1B
                                    : code >= 0x10000 && code <= 0x10FFFF;
  return allowed ? bytes : 0;
}

std::string escaped(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::size_t bytes = character_bytes(text);
    if (bytes == 0) {
      result += "&#xFFFD;";
    } else if (std::string_view("<>&\"'").find(text[0]) != std::string_view::npos) {
      result += "&#" + std::to_string(int{text[0]}) + ";";
    } else {
      result += text.substr(0, bytes);
    }
    text.remove_prefix(std::max<std::size_t>(bytes, 1));
  }
  return result;
}

/// A range widened to multiples of a round step.
struct Axis {
  Axis(const Panel& panel, int coordinate) {
    for (const Series& series : panel.series) {
      for (const auto& point : series.points) {
        if (!std::isfinite(point[coordinate])) continue;
        low = std::min(low, point[coordinate]);
        high = std::max(high, point[coordinate]);
      }
    }
    if (low > high) low = 0;
    if (low >= high) high = low + 1;
    step = std::pow(10, std::floor(std::log10((high - low) / 4)));
    for (const double factor : {2.0, 2.5, 2.0}) {
      if ((high - low) / step > 8) step *= factor;
    }
    low = std::floor(low / step) * step;
    high = std::ceil(high / step) * step;
  }

  [[nodiscard]] long ticks() const { return std::lround((high - low) / step); }
  [[nodiscard]] double tick(long index) const { return low + static_cast<double>(index) * step; }
  [[nodiscard]] double share(double value) const { return (value - low) / (high - low); }

  double low = std::numeric_limits<double>::max();
  double high = std::numeric_limits<double>::lowest();
  double step = 1;
};

class Drawing {
 public:
  template <class Content>
  void text(double x, double y, const char* anchor, const Content& content, const char* more = "") {
    svg << "<text transform='translate(" << x << ' ' << y << ')' << more << "' text-anchor='"
        << anchor << "'>" << content << "</text>\n";
  }

  void line(const std::vector<std::array<double, 2>>& points, const char* color, double width) {
    svg << "<polyline fill='none' stroke='" << color << "' stroke-width='" << width << "' points='";
    for (const auto& [x, y] : points) {
      if (std::isfinite(x) && std::isfinite(y)) svg << x << ',' << y << ' ';
    }
    svg << "'/>\n";
  }

  void panel(const Panel& panel, double left) {
    const Axis across(panel, 0);
    const Axis up(panel, 1);
    const double bottom = kTop + kHeight;
    const auto x_of = [&](double value) { return left + kWidth * across.share(value); };
    const auto y_of = [&](double value) { return bottom - kHeight * up.share(value); };
    for (long i = 0; i <= across.ticks(); ++i) {
      const double x = x_of(across.tick(i));
      line({{x, kTop}, {x, bottom}}, "#e4e4e4", 1);
      text(x, bottom + 18, "middle", across.tick(i));
    }
    for (long i = 0; i <= up.ticks(); ++i) {
      const double y = y_of(up.tick(i));
      line({{left, y}, {left + kWidth, y}}, "#e4e4e4", 1);
      text(left - 8, y + 4, "end", up.tick(i));
    }
    text(left + kWidth / 2, bottom + 40, "middle", escaped(panel.x_label));
    text(left - 45, kTop + kHeight / 2, "middle", escaped(panel.y_label), " rotate(-90)");
    for (std::size_t i = 0; i < panel.series.size(); ++i) {
      auto points = panel.series[i].points;
      for (auto& [x, y] : points) std::tie(x, y) = std::pair(x_of(x), y_of(y));
      line(points, kColors[i % kColors.size()], 1.8);
    }
  }

  std::ostringstream svg;
};

}  // namespace

std::string line_chart(const std::string& title, const std::vector<Panel>& panels) {
  const double pitch = kLeft + kWidth + 15;
  const double legend = pitch * static_cast<double>(panels.size()) + 5;
  Drawing drawing;
  drawing.svg.precision(5);
  drawing.svg << "<svg xmlns='http://www.w3.org/2000/svg' width='" << legend + 220 << "' height='"
              << kTop + kHeight + 55 << "' font-family='sans-serif' font-size='13'>\n"
              << "<rect width='100%' height='100%' fill='white'/>\n";
  drawing.text(kLeft, 24, "start", escaped(title), " scale(1.15)");
  for (std::size_t i = 0; i < panels.size(); ++i) {
    drawing.panel(panels[i], kLeft + pitch * static_cast<double>(i));
  }
  for (std::size_t i = 0; i < panels.at(0).series.size(); ++i) {
    const double y = kTop + 8 + 22 * static_cast<double>(i);
    drawing.line({{legend, y}, {legend + 22, y}}, kColors[i % kColors.size()], 3);
    drawing.text(legend + 28, y + 4, "start", escaped(panels[0].series[i].name));
  }
  return drawing.svg.str() + "</svg>\n";
}

}  // namespace bench
