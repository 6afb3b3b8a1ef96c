"""Plots of certificates and attacks, as PNG files."""

import io
import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import MaxNLocator

from marlkit.core.files import write_atomically
from marlkit.reports.findings_tables import describe_counts, describe_differences
from marlkit.reports.groups import gathered
from marlkit.reports.stored_findings import PGD_RETURN, PGD_WINS, Finding, parse_attack
from marlkit.smoothing.attacks import Attack
from marlkit.smoothing.certificates import EpisodeCertificate
from marlkit.smoothing.expected_return import ExpectedReturnCertificate
from marlkit.smoothing.paper import PaperEpisode, PaperReturn
from marlkit.smoothing.return_certificate import ReturnCertificate

ReturnBounds = ReturnCertificate | ExpectedReturnCertificate | PaperReturn
Points = dict[float, float]

SIZES = {"radius": "ℓ2 radius, each agent and step", "budget": "ℓ2 budget, all agents and steps"}
NAMED_AGENTS = 10
"""A larger team's agents are left out of the legend."""
LEGEND_WIDTH = 44
"""In characters. A wider legend would leave no space for the axes."""


def plot_radii(certificates: Sequence[EpisodeCertificate | PaperEpisode], path: Path) -> None:
    """Each agent's radius by step, a panel for each certificate. A gap is a step with no choice."""
    figure, panels = _figure(len(certificates))
    for axes, certificate in zip(panels, certificates, strict=True):
        steps = certificate.steps
        numbers = [step.step for step in steps]
        agents = dict.fromkeys(agent for step in steps for agent in step.radii)
        for index, agent in enumerate(agents):
            # The font may lack a name's glyphs. Matplotlib hides a label that starts with "_".
            prefix = " " if str(agent).isascii() else f" agent {index + 1} of {len(agents)}: "
            name = f"{prefix}{agent}" if len(agents) <= NAMED_AGENTS else None
            radii = [step.radii.get(agent, math.nan) for step in steps]
            axes.plot(numbers, radii, marker="o", markersize=3, linewidth=1, label=name)
        if isinstance(certificate, PaperEpisode):
            team = {"selected agents (no guarantee)": [step.radius for step in certificate.steps]}
        else:
            team = {
                "team, deployed vote": [step.deployed_radius for step in certificate.steps],
                "selected agents": [step.selected_radius for step in certificate.steps],
            }
        for (label, radii), style in zip(team.items(), (":", "--"), strict=False):
            axes.plot(numbers, radii, style, color="black", linewidth=1, label=label)
        axes.set(
            xlabel="Step",
            ylabel="ℓ2 radius for each step",
            ylim=(0, None),
            title=f"σ = {certificate.sigma:g}, {certificate.samples:,} samples, "
            f"α = {certificate.alpha:g}, return {certificate.episode_return:.2f}\n"
            f"1 episode, from environment seed {certificate.env_seed}",
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _save(figure, path)


def plot_returns(
    certificates: Sequence[ReturnBounds], attacks: Sequence[Attack], path: Path
) -> None:
    """Certified and attacked returns against the radius, with a colour for each σ."""
    wins = [
        c for c in certificates if isinstance(c, ExpectedReturnCertificate) and c.win_rate_bounds
    ]
    figure, (axes, *others) = _figure(1 + bool(wins))
    sigmas = list(dict.fromkeys([c.sigma for c in certificates] + [a.sigma for a in attacks]))
    curve_counts: Counter[tuple[Axes, float | None, str]] = Counter()

    def draw(on: Axes, sigma: float | None, label: str, points: Points | None, style: str) -> None:
        finite = {x: y for x, y in sorted((points or {}).items()) if math.isfinite(y)}
        if finite:
            name = f"{'not smoothed' if sigma is None else f'σ = {sigma:g}'}, {label}"
            # Between two radii, the larger one's bound holds.
            shape = "steps-pre" if label.startswith("certified") else "default"
            colour = f"C{sigmas.index(sigma) + len(sigmas) * curve_counts[on, sigma, style]}"
            curve_counts[on, sigma, style] += 1
            on.plot(list(finite), list(finite.values()), style, color=colour, label=name, ds=shape)

    for each in certificates:
        episodes = each.samples if isinstance(each, ExpectedReturnCertificate) else 1
        counts = f"({describe_counts([episodes], 'episode')}, seed {each.env_seed})"
        if isinstance(each, PaperReturn):
            claim = {each.radius: each.least_return}
            draw(axes, each.sigma, f"claimed, no guarantee {counts}", claim, "s")
        else:
            draw(axes, each.sigma, f"certified {counts}", each.bounds, "o-")
        if isinstance(each, ReturnCertificate):
            draw(axes, each.sigma, f"certified, deployed vote {counts}", each.deployed_bounds, ".:")
        if isinstance(each, ExpectedReturnCertificate) and others:
            draw(others[0], each.sigma, f"certified {counts}", each.win_rate_bounds, "o-")
    for label, curve in _group_attacks(attacks):
        first, points = curve[0], {each.size or 0: each.value for each in curve}
        style = "x--" if first.measure in (PGD_RETURN, PGD_WINS) else "+-."
        for panel in others if first.measure.is_rate else [axes]:
            draw(panel, first.sigma, label, points, style)
    in_total = any(isinstance(c, ExpectedReturnCertificate) for c in certificates)
    in_total |= any(attack.budget is not None for attack in attacks)
    size = SIZES["budget" if in_total else "radius"]
    for panel, quantity in zip((axes, *others), ("Team return", "Win rate"), strict=False):
        panel.set(xlabel=size, ylabel=quantity, xlim=(0, None))
        # Values that differ only by rounding would get ticks around 0 and an offset.
        low, high = panel.get_ylim()
        padding = max(0, abs(high) / 20 - (high - low))
        panel.set_ylim(low - padding, high + padding)
    if any(isinstance(each, ReturnCertificate) for each in certificates):
        _leave_out_floors(axes, certificates, attacks)
    _save(figure, path)


def _group_attacks(attacks: Sequence[Attack]) -> Iterator[tuple[str, list[Finding]]]:
    """Each curve's label and findings. The attacks of one curve differ only in their size."""
    findings, settings = [], []
    for attack in attacks:
        checksums = {"policy": attack.policy_checksum, "definition": attack.env_checksum}
        for finding in parse_attack(attack.to_dict()):
            identity = {name: str(checksum)[:8] for name, checksum in checksums.items()}
            findings.append(finding)
            settings.append(finding.settings | identity | {"limit": finding.limit})
    curves = gathered(
        zip(findings, describe_differences(settings), strict=True),
        lambda each: (each[0].measure, each[0].sigma, each[0].env_seed, each[0].episodes, each[1]),
    )
    for (measure, _, seed, episodes, variant), same in curves.items():
        method = "PGD" if measure in (PGD_RETURN, PGD_WINS) else "random noise"
        details = filter(None, [describe_counts([episodes], "episode"), f"seed {seed}", variant])
        yield f"under {method} ({', '.join(details)})", [finding for finding, _ in same]


def _format_label(text: str) -> str:
    """`text` as Matplotlib can draw it: a character that its font lacks becomes an escape."""
    font = get_font(findfont(FontProperties()))
    drawable = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in text)
    # Matplotlib reads dollars as mathematics.
    return textwrap.fill(drawable, LEGEND_WIDTH, max_lines=4).replace("$", r"\$")


def _leave_out_floors(
    axes: Axes, certificates: Sequence[ReturnBounds], attacks: Sequence[Attack]
) -> None:
    """An unfinished search's bound can lie so far below any real return as to flatten the rest."""
    searches = (each for each in certificates if isinstance(each, ReturnCertificate))
    played = [w.episode_return for each in searches for w in each.witnesses.values() if w]
    if played := played + [attack.mean_return for attack in attacks]:
        show_little_below(axes, played)


def show_little_below(axes: Axes, returns: Sequence[float]) -> None:
    room = max(max(returns) - min(returns), abs(max(returns))) or 1
    axes.set_ylim(max(axes.get_ylim()[0], min(returns) - room), max(returns) + room / 10)


def _figure(panels: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    return figure, [figure.add_subplot(panels, 1, row + 1) for row in range(panels)]


def _save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        lines, labels = axes.get_legend_handles_labels()
        if lines:
            axes.legend(
                lines,
                list(map(_format_label, labels)),
                frameon=False,
                loc="upper left",
                bbox_to_anchor=(1, 1),
                fontsize="small",
            )
    # Each panel is at least as tall as its legend.
    legends = filter(None, (axes.get_legend() for axes in figure.axes))
    height = max((each.get_window_extent().height / figure.dpi for each in legends), default=0)
    figure.set_figheight(0.6 + max(3.2, height + 0.6) * len(figure.axes))
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    write_atomically(path, image.getvalue())
