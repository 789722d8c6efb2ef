"""Renders a grouped horizontal bar chart as SVG."""

from html import escape

SERIES_COLORS = ["#0b6e99", "#a9b0b6", "#d3d8dc"]
# In pixels.
CHART_WIDTH, LABEL_WIDTH, BAR_HEIGHT, GROUP_GAP, HEADER_HEIGHT = 720, 150, 15, 12, 56


def render_svg(title: str, series_names: list[str], groups: dict[str, list[float]]) -> str:
    """`groups` maps each label to one value per entry of `series_names`."""
    group_height = len(series_names) * BAR_HEIGHT + GROUP_GAP
    chart_height = HEADER_HEIGHT + len(groups) * group_height
    scale = (CHART_WIDTH - LABEL_WIDTH - 60) / max(map(max, groups.values()))
    elements = [f'<rect width="{CHART_WIDTH}" height="{chart_height}" fill="white"/>']

    def add_text(x: float, y: float, text: str, attributes: str = "") -> None:
        elements.append(f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>')

    def add_bar(x: float, y: float, width: float, color: str) -> None:
        elements.append(f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR_HEIGHT - 2}" fill="{color}"/>')

    add_text(10, 20, title, 'font-size="14" font-weight="bold"')
    for series_index, name in enumerate(series_names):
        add_bar(LABEL_WIDTH + series_index * 100, 31, BAR_HEIGHT - 2, SERIES_COLORS[series_index])
        add_text(LABEL_WIDTH + series_index * 100 + 18, 42, name)
    for group_index, (label, values) in enumerate(groups.items()):
        group_y = HEADER_HEIGHT + group_index * group_height
        add_text(LABEL_WIDTH - 10, group_y + (group_height - GROUP_GAP) / 2 + 3, label, 'text-anchor="end"')
        for series_index, value in enumerate(values):
            y = group_y + series_index * BAR_HEIGHT
            add_bar(LABEL_WIDTH, y, value * scale, SERIES_COLORS[series_index])
            add_text(LABEL_WIDTH + value * scale + 5, y + 11, f"{value:,.0f}")
    svg_attributes = f'width="{CHART_WIDTH}" height="{chart_height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {svg_attributes}>', *elements, "</svg>\n"])
