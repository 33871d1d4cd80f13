// Draws the map, the table of hosts and one host's details. Names come from tenants and hosts, so
// they only ever become text nodes, and never markup.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const ROWS_AT_A_TIME = 50;
const RESOURCE_NAMES = { VCPU: "vCPUs", PCPU: "Dedicated CPUs", MEMORY_MB: "RAM", DISK_GB: "Disk" };
const collator = new Intl.Collator("en", { numeric: true });
const $ = (selector) => document.querySelector(selector);

function element(tag, properties = {}, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

const text = (tag, content, className = "") => element(tag, { textContent: content, className });
const number = (figure) => Math.round(figure).toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => (share === null ? "" : `${Math.round(share)}%`);

function amount(resource, figure) {
  if (resource === "MEMORY_MB") return `${(Math.round(figure / 102.4) / 10).toLocaleString("en")} GiB`;
  return resource === "DISK_GB" ? `${number(figure)} GiB` : number(figure);
}

// The hosts, as hosts.py has packed them

function unpack([name, node, state, why, zone, rack, count, load, resources, tags, sizes, instances]) {
  const word = (id) => data.words[id];
  const host = {
    name, node, count, load,
    title: node ? `${name} (${node})` : name,
    state: word(state), why: word(why), zone: word(zone), rack: word(rack),
    resources: resources.map(([id, used, limit, held = 0, reserved = 0]) => (
      { name: word(id), used, limit, held, reserved })),
    tags: tags.map(word),
    sizes: sizes.map(([id, times]) => [word(id), times]),
    instances: instances.map(([uuid, title, id]) => ({ uuid, title, size: word(id) })),
  };
  const shareOf = (...names) => {
    const shares = host.resources.filter((each) => names.includes(each.name) && each.limit);
    return shares.length ? 100 * Math.max(...shares.map((each) => each.used / each.limit)) : null;
  };
  host.cpu = shareOf("VCPU", "PCPU");
  host.ram = shareOf("MEMORY_MB");
  host.disk = shareOf("DISK_GB");
  host.fill = shareOf("VCPU", "PCPU", "MEMORY_MB", "DISK_GB");

  // A value may be a list, and a search for any one of its items finds the host.
  const pairs = [`host=${name}`, `state=${host.state}`, `zone=${host.zone}`, ...host.tags];
  const items = (pair) => {
    const at = pair.indexOf("=") + 1;
    return pair.slice(at).split(",").map((value) => pair.slice(0, at) + value.trim());
  };
  host.pairs = new Set([...pairs, ...pairs.flatMap(items)].map((pair) => pair.toLowerCase()));
  host.names = new Set([name, ...host.instances.map((each) => each.title)].map((x) => x.toLowerCase()));
  host.searchText = [
    host.title, host.why, ...pairs.map((pair) => pair.slice(pair.indexOf("=") + 1)),
    ...host.sizes.map(([size]) => size), ...host.instances.flatMap((each) => [each.uuid, each.title]),
  ].join("\n").toLowerCase();
  return host;
}

const hosts = data.hosts.map(unpack).sort((a, b) => collator.compare(a.title, b.title));
// These are the hosts that the search finds, in the order of the table.
let found = hosts;

// The map

// A measure's `steps` are the percentages at which its colour changes.
const FILL_STEPS = [50, 75, 90, 100];
const LOAD_STEPS = [data.hotPercent / 2, (data.hotPercent * 3) / 4, data.hotPercent];
const MEASURES = [
  { key: "fill", title: "Fullest resource", steps: FILL_STEPS },
  { key: "cpu", title: "CPUs", steps: FILL_STEPS },
  { key: "ram", title: "RAM", steps: FILL_STEPS },
  { key: "disk", title: "Disk", steps: FILL_STEPS },
  { key: "load", title: "Measured load", steps: LOAD_STEPS },
].filter(({ key }) => key === "fill" || hosts.some((host) => host[key] !== null));

function paint(gauge, share, steps) {
  gauge.className = share === null ? "unknown" : `fill-${steps.filter((x) => share > x).length}`;
  gauge.style.setProperty("--share", `${share ?? 0}%`);
  return gauge;
}

function groupedBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(item[key])) groups.set(item[key], []);
    groups.get(item[key]).push(item);
  }
  return [...groups].sort(([a], [b]) => collator.compare(a, b));
}

function searchLink(title, query) {
  const link = text("button", title, "link");
  link.dataset.search = query;
  return link;
}

const racks = [];

function buildRack([name, members]) {
  const average = text("small", "");
  for (const host of members) host.cell = element("i", { onclick: () => showHost(host) });
  const cells = element("div", { className: "cells" }, members.map((host) => host.cell));
  cells.style.setProperty("--across", Math.max(10, Math.ceil(3 * Math.sqrt(members.length) - 4)));
  racks.push({ members, average });
  const title = name ? searchLink(name, `rack=${name}`) : "no rack";
  const isAtRisk = data.scope === "rack" && name.split(",").some((each) => data.atRisk.includes(each));
  const className = isAtRisk ? "rack at-risk" : "rack";
  return element("div", { className }, [element("h4", {}, [title, average]), cells]);
}

function buildMap() {
  $("#map").className = hosts.length <= 60 ? "few" : hosts.length > 2000 ? "many" : "";
  for (const [zone, members] of groupedBy(hosts, "zone")) {
    const instances = members.reduce((sum, host) => sum + host.count, 0);
    const counts = `${counted(members.length, "host")}, ${counted(instances, "instance")}`;
    $("#map").append(element("div", { className: "zone" }, [
      element("h3", {}, [`${zone} `, text("small", counts)]),
      element("div", { className: "racks" }, groupedBy(members, "rack").map(buildRack)),
    ]));
  }
  for (const measure of MEASURES) {
    measure.button = element("button", { textContent: measure.title, onclick: () => colourBy(measure) });
    $("#measures").append(measure.button);
  }
}

function colourBy(measure) {
  const { key, title, steps } = measure;
  const lit = new Set(found);
  for (const each of MEASURES) each.button.setAttribute("aria-pressed", each === measure);
  for (const host of hosts) {
    const isUp = host.state === "up";
    paint(host.cell, host[key], steps);
    if (!isUp) host.cell.className = host.state;
    host.cell.classList.toggle("dim", !lit.has(host));
    host.cell.title = `${host.title}\n${isUp ? `${title}: ${percent(host[key]) || "not known"}` : host.state}`;
  }
  for (const { members, average } of racks) {
    const shares = members.filter((x) => x.state === "up" && x[key] !== null).map((x) => x[key]);
    average.textContent = percent(shares.length ? shares.reduce((a, b) => a + b) / shares.length : null);
  }
  const entries = [
    ...steps.map((step, at) => [`fill-${at}`, `to ${percent(step)}`]),
    [`fill-${steps.length}`, "more"],
    ["unknown", "not known"], ["disabled", "disabled"], ["stale", "stale"], ["down", "down"],
  ].filter(([name]) => name.startsWith("fill") || $(`#map i.${name}`));
  if ($("#map .at-risk")) entries.push(["risk", "rack cannot be lost"]);
  $("#map-legend").replaceChildren(
    ...entries.map(([name, meaning]) => element("li", {}, [text("i", "", name), meaning])));
}

// The table of hosts

function gaugeCell(share, steps) {
  if (share === null) return element("td");
  const gauge = paint(element("i"), share, steps);
  gauge.classList.add("meter");
  return element("td", { className: "n" }, [percent(share), gauge]);
}

const COLUMNS = [
  { key: "title", title: "Host", cell: (host) => element("td", {}, [text("button", host.title, "link")]) },
  { key: "state", title: "State", cell: (host) => text("td", host.state, `state-${host.state}`) },
  { key: "zone", title: "Zone" },
  { key: "rack", title: "Rack" },
  { key: "count", title: "Instances", isFigure: true, cell: (host) => text("td", number(host.count), "n") },
  ...MEASURES.slice(1).map(({ key, title, steps }) => (
    { key, title, isFigure: true, cell: (host) => gaugeCell(host[key], steps) })),
  { key: "why", title: "Why not up" },
];

function makeSortable(heading, onclick) {
  heading.replaceChildren(element("button", { textContent: heading.textContent }));
  heading.onclick = () => {
    // Figures are most often wanted largest first.
    const order = heading.getAttribute("aria-sort");
    const isDescending = order ? order === "ascending" : heading.classList.contains("n");
    for (const each of heading.parentNode.children) each.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
    onclick(isDescending ? -1 : 1);
  };
  return heading;
}

const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a ?? -1) - (b ?? -1));

function buildTables() {
  for (const column of COLUMNS) {
    $("#hosts thead tr").append(makeSortable(text("th", column.title, column.isFigure ? "n" : ""), (sign) => {
      hosts.sort((a, b) => sign * compare(a[column.key], b[column.key]));
      search();
    }));
  }
  for (const heading of document.querySelectorAll(".sortable th")) {
    const body = heading.closest("table").tBodies[0];
    const valueIn = ({ cells }) => {
      const { dataset, textContent } = cells[heading.cellIndex];
      return "order" in dataset ? Number(dataset.order) : textContent.trim();
    };
    makeSortable(heading, (sign) => {
      body.append(...[...body.rows].sort((a, b) => sign * compare(valueIn(a), valueIn(b))));
    });
  }
}

function showRows(count) {
  const cellOf = (host, column) => (column.cell ? column.cell(host) : text("td", host[column.key]));
  const rows = found.slice(0, count).map((host) => (
    element("tr", { onclick: () => showHost(host) }, COLUMNS.map((column) => cellOf(host, column)))));
  $("#hosts tbody").replaceChildren(...rows);
  Object.assign($("#more"), {
    hidden: found.length <= count,
    textContent: `Show more (${number(found.length - count)} left)`,
    onclick: () => showRows(count * 4),
  });
}

// Searching

function search() {
  const query = $("#search").value.trim().toLowerCase();
  const hasPair = (host, term) => host.pairs.has(term) || host.pairs.has(term.replace(/=true$/, "=yes"));
  const matches = (host, term) => hasPair(host, term) || host.searchText.includes(term);
  const terms = query.split(/\s+/);
  // A whole name finds only its host, and not those with a name or a UUID that contains it.
  found = hosts.filter((host) => query && host.names.has(query));
  if (!found.length) found = hosts.filter((x) => matches(x, query) || terms.every((term) => matches(x, term)));
  $("#matches").value = query ? `${number(found.length)} of ${counted(hosts.length, "host")}` : "";
  const lit = new Set(found);
  for (const host of hosts) host.cell.classList.toggle("dim", !lit.has(host));
  showRows(ROWS_AT_A_TIME);
}

// One host

function resourceBar({ name, used, limit, held, reserved }) {
  const over = Math.max(used - limit, 0);
  const parts = { used: used - held - over, held, "fill-4": over, reserved, free: limit - used - reserved };
  const kept = [held && `${amount(name, held)} of that held`, reserved && `${amount(name, reserved)} more kept for a failure`];
  const notes = [...kept, over && `${amount(name, over)} over the limit`].filter(Boolean);
  const words = [`${amount(name, used)} of ${amount(name, limit)}`, ...notes].join(", ");
  const bar = element("div", { className: "bar" });
  for (const [part, figure] of Object.entries(parts)) {
    if (figure > 0) bar.appendChild(text("i", "", part)).style.flexGrow = (1000 * figure) / limit;
  }
  const heading = element("p", {}, [text("strong", RESOURCE_NAMES[name] ?? name), text("span", words)]);
  return element("div", { className: "resource" }, [heading, bar]);
}

function showHost(host) {
  const row = (...cells) => element("tr", {}, cells.map((cell) => text("td", cell)));
  const rows = host.instances.map((each) => row(each.title, each.size, each.uuid));
  const load = host.load === null ? "" : ` Its CPUs are measured to be ${percent(host.load)} busy.`;
  const place = `It is in zone ${host.zone}${host.rack && `, rack ${host.rack}`}.`;
  $("#host > div").replaceChildren(
    text("h2", host.title),
    element("p", {}, [text("span", host.why ? `${host.state}: ${host.why}` : host.state, `state-${host.state}`)]),
    text("p", place + load, "aside"),
    ...host.resources.map(resourceBar),
    text("h3", host.tags.length ? "Labels and aggregates" : ""),
    element("div", { className: "tags" }, host.tags.map((tag) => text("code", tag))),
    text("h3", counted(host.count, "instance")),
    text("p", host.sizes.map(([size, times]) => `${times} × ${size}`).join("; ")),
    data.listsInstances
      ? element("table", {}, [element("tbody", {}, rows)])
      : text("p", "This cloud has too many instances for the page to list them.", "aside"),
  );
  $("#host").showModal();
}

// Putting it together

buildMap();
buildTables();
colourBy(MEASURES[0]);
search();
$("#search").oninput = () => {
  search();
  // The map and the table show the result, so one of them must be in view.
  const isInView = (card) => {
    const { top, bottom } = $(card).getBoundingClientRect();
    return top < innerHeight / 2 && bottom > innerHeight / 4;
  };
  if (!isInView("#map-card") && !isInView("#hosts")) $("#map-card").scrollIntoView();
};
$("#search-form").onsubmit = (event) => {
  event.preventDefault();
  if (found.length === 1) showHost(found[0]);
  else $("#hosts").scrollIntoView();
};
$("#host").onclick = ({ target, offsetX, offsetY }) => {
  const isOutside = offsetX < 0 || offsetY < 0 || offsetX > target.offsetWidth || offsetY > target.offsetHeight;
  if (target === $("#host") && isOutside) target.close();
};
document.onclick = ({ target }) => {
  if (!target.dataset?.search) return;
  $("#search").value = target.dataset.search;
  search();
  $("#map-card").scrollIntoView();
};
