// Searches, filters and sorts the lists of groups, and shows a chart's values under the pointer.
// It only reads the page, and writes text or attributes. Without it, every group is simply listed.
"use strict";
const PAGE = 20;

for (const list of document.querySelectorAll(".list")) {
  const [search, order, status, items, more] = ["input", "select", "[role=status]", ".items", ".more"].map(
    selector => list.querySelector(selector));
  const buttons = [...list.querySelectorAll(".filters button")];
  const groups = [...items.children];
  const texts = new Map();
  let filter = buttons[0], shown = PAGE;

  const passes = (group, button) => !button.value || group.dataset.filters.split(",").includes(button.value);
  // Users' text alone, or a search for "token" or "sample" would find every group.
  const textOf = group => {
    if (!texts.has(group)) {
      const parts = [...group.querySelectorAll("pre, .field")].map(part => part.textContent);
      texts.set(group, parts.join("\n").toLowerCase());
    }
    return texts.get(group);
  };
  const update = () => {
    const query = search.value.trim().toLowerCase();
    const passing = groups.filter(group => passes(group, filter));
    const found = query ? passing.filter(group => textOf(group).includes(query)) : passing;
    const key = order.value.replace("-", ""), sign = order.value.startsWith("-") ? -1 : 1;
    const rank = group => Number.isNaN(+group.dataset[key]) ? Infinity : sign * group.dataset[key];
    found.sort((one, other) => rank(one) - rank(other) || 0);
    items.replaceChildren(...found.slice(0, shown));
    more.hidden = found.length <= shown;
    for (const button of buttons) button.setAttribute("aria-pressed", button === filter);
    const leftOut = (filter.dataset.total ?? list.dataset.total) - passing.length;
    status.textContent = `${found.length} found` + (leftOut ? `; ${leftOut.toLocaleString("en")} more are not on this page` : "");
  };
  const restart = () => { shown = PAGE; update(); };

  for (const button of buttons) {
    const count = document.createElement("b");
    count.textContent = groups.filter(group => passes(group, button)).length;
    button.append(" ", count);
    button.addEventListener("click", () => { filter = button; restart(); });
  }
  search.addEventListener("input", restart);
  order.addEventListener("change", restart);
  more.addEventListener("click", () => { shown += 2 * PAGE; update(); });
  list.querySelector(".controls").hidden = false;
  update();
}

for (const pointer of document.querySelectorAll(".pointer")) {
  const area = pointer.parentElement, chart = area.closest(".chart"), at = chart.querySelector(".at");
  const lines = [...chart.querySelectorAll("[data-points]")].map(label => ({
    label,
    last: label.textContent,
    points: label.dataset.points.split(";").slice(0, -1).map(point => point.split("|")),
  }));
  area.addEventListener("pointermove", event => {
    const box = area.getBoundingClientRect(), wanted = 100 * (event.clientX - box.x) / box.width;
    const [place, x] = lines.flatMap(line => line.points).reduce(
      (best, point) => Math.abs(point[0] - wanted) < Math.abs(best[0] - wanted) ? point : best);
    // Thinned lines have their points at slightly different places.
    for (const line of lines) {
      const point = line.points.find(one => one[0] === place) ?? line.points.find(one => Math.abs(one[0] - place) < 0.5);
      line.label.textContent = point ? point[2] : "–";
    }
    at.textContent = `${at.dataset.unit} ${x}`;
    pointer.style.left = `${place}%`;
    pointer.hidden = false;
  });
  area.addEventListener("pointerleave", () => {
    for (const line of lines) line.label.textContent = line.last;
    at.textContent = "";
    pointer.hidden = true;
  });
}
