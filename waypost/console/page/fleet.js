// The views of the whole fleet. The server answers these from memory.

import { useContext } from "preact/hooks";
import { changed } from "./address.js";
import { Connection, useCall } from "./api.js";
import { ActionButton, simple } from "./dialog.js";
import { ago, counted, duration, moment, number } from "./format.js";
import { html } from "./html.js";
import { Mend } from "./mending.js";
import { Charts, Coverage, Explain, Facts, Freshness, Link, Sparkline, State } from "./parts.js";
import { List, useList } from "./table.js";

/** @typedef {import("./table.js").Column} Column */

const figure = (title, field) => ({
  title,
  sort: `-${field}`,
  kind: "figure",
  cell: (row) => number(row[field]),
});
const words = (title, text) => ({
  title,
  kind: "words",
  cell: (row) => html`<span title=${text(row)}>${text(row)}</span>`,
});
const link = (title, field, to) => ({
  title,
  sort: field,
  kind: "name",
  cell: (row) => row[field] && html`<${Link} to=${to(row)}>${row[field]}<//>`,
});
const state = (title) => ({
  title,
  sort: "state",
  kind: "short",
  cell: (row) => html`<${State} state=${row.state} />`,
});
const trend = {
  title: "Trend",
  kind: "trend",
  cell: (row) => row.charts && html`<${Sparkline} values=${row.charts.depth} />`,
};
const since = (row) =>
  row.since
    ? `${row.or_earlier ? "At least since" : "Since"} ${moment(row.since)} (${ago(row.since)}). `
    : "";
const toMachine = (name) => ({ view: "machine", name });

const KINDS = {
  silent: "Silent machines",
  backlog: "Backlogs",
  "no consumer": "No consumer",
  poison: "With poison",
  "dead letters": "Dead letter groups",
  missing: "Missing messages",
  certificate: "Certificates",
  standby: "No standby",
  directory: "Directory",
};
// Others see only some of these, or none, so for them there may be more.
const ONLY_FOR_ADMINISTRATORS = ["missing", "certificate", "standby", "backlog"];

/** @type {Column[]} */
const PROBLEMS = [
  { ...state("Problem"), sort: "rank" },
  link("Where", "name", (row) => row.view),
  { ...figure("Messages", "count"), cell: (row) => row.count != null && number(row.count) },
  trend,
  words("What is known", (row) => since(row) + row.reason),
  {
    title: "",
    kind: "one-button",
    cell: (row) => row.explain && html`<${Explain} ...${row.explain} />`,
  },
];

export function Overview({ kind = "" }) {
  const list = useList("overview", { kind });
  const { machines, not_asked, silent, is_administrator } = useContext(Connection);
  const isKnown = machines && !not_asked;
  const tile = ([name, title]) => {
    const count = name === "silent" ? silent : list.data?.counts[name];
    const isHidden = !is_administrator && ONLY_FOR_ADMINISTRATORS.includes(name);
    const mayBeMore = !isKnown || isHidden || (silent && name !== "silent");
    const to = changed({ kind: name === kind ? "" : name, page: "" });
    return html`<a class=${count ? "bad" : ""} href=${to} aria-current=${name === kind}>
      <b>${number(count)}${count != null && mayBeMore ? "+" : ""}</b> ${title}
    </a>`;
  };
  return html`<h1>What needs attention</h1>
    <${Coverage} what="queues and dead letters" />
    <nav class="tiles" aria-label="Kinds of problem">${Object.entries(KINDS).map(tile)}</nav>
    <${Charts}
      charts=${list.data?.charts}
      names=${["depth", "outgoing", "arrived", "removed"]}
      mayBeMore=${silent > 0}
    />
    <${List}
      list=${list}
      name="Problems"
      columns=${PROBLEMS}
      search="Search the problems"
      empty=${isKnown ? "No problem was found." : "No problem has been found so far."}
    />`;
}

const MACHINES = [
  link("Machine", "name", (row) => toMachine(row.name)),
  state("State"),
  figure("Queues", "queues"),
  figure("Outgoing", "outgoing"),
  figure("Dead letters", "dead_letters"),
  { title: "Version", sort: "version", kind: "figure", cell: (row) => row.version },
  { ...words("Details", (row) => since(row) + (row.reason || row.address)), sort: "since" },
];

export const Machines = () =>
  html`<h1>Machines</h1>
    <${List}
      list=${useList("machines")}
      name="Machines"
      columns=${MACHINES}
      search="Search the machines"
      empty="None is known yet."
    />`;

export function Machine({ name = "" }) {
  const found = useCall("machine", { name });
  const { state, reason, age, address, version, active_address, standbys, warnings, missing } =
    found.data ?? {};
  const lost = (each) => `${counted(each.count, "message")} from ${each.origin} to ${each.queue}`;
  const facts = {
    address,
    version,
    ...(active_address && { active_address, standbys }),
    warnings,
    missing: missing?.map(lost),
  };
  const own = (title, queue) =>
    html`<${Link} to=${{ view: "queue", name: `${name}\\${queue}` }}>${title}<//>`;
  return html`<h1>${name}</h1>
    <${Freshness} result=${found}>
      <${State} state=${state} /> ${found.data && since(found.data)}${reason}
      ${age != null && `It was last asked ${duration(age)} ago.`}
    <//>
    <nav class="tools" aria-label="Its queues">
      <${Link} to=${{ view: "queues", machine: name }}>Queues<//>
      ${own("Dead letters", "DeadLetter$")} ${own("Transactional dead letters", "XactDeadLetter$")}
      ${own("Journal", "Journal$")}
    </nav>
    <h2>Outgoing queues</h2>
    <${OutgoingList} machine=${name} isKnown=${found.data?.queues != null} />
    ${found.data?.queues != null &&
    html`<h2>Details</h2>
      <${Facts} facts=${facts} />`}`;
}

const QUEUES = [
  link("Queue", "name", (row) => ({ view: "queue", name: row.name })),
  {
    ...words("Label", (row) => row.label),
    sort: "label",
    cell: (row) =>
      html`${row.silent && html`<${State} state="${row.silent} does not answer" /> `}${row.label}`,
  },
  figure("Messages", "depth"),
  trend,
  figure("Consumers", "consumers"),
  figure("Poison", "poison"),
];
const CREATE = simple(
  "Create",
  "A public queue can be on any machine, and a private one only on the console's own.",
  html`<label
      >Path<input
        name="path"
        placeholder="beta/orders or ./private$/notes"
        required
        autocomplete="off"
    /></label>
    <label>Label<input name="label" autocomplete="off" /></label>
    <label class="check"><input name="transactional" type="checkbox" />Transactional</label>`,
  "create",
  (form) => ({ ...form, transactional: Boolean(form.transactional) }),
);

export const Queues = ({ machine = "" }) =>
  html`<h1>Queues${machine && ` on ${machine}`}</h1>
    <${Coverage} what="queues" />
    <${List}
      list=${useList("queues", { machine })}
      name="Queues"
      columns=${QUEUES}
      search="Search by path, label or GUID"
      empty="None is known."
    >
      <${ActionButton} action=${CREATE}>New queue<//>
    <//>`;

function pausing({ machine, format_name: name, to, state }) {
  const paused = state !== "paused";
  const text = `${paused ? "Hold" : "Let go"} the messages on ${machine} for ${to}?`;
  return simple(paused ? "Pause" : "Resume", text, null, "pause", () => ({
    machine,
    name,
    paused,
  }));
}

const OUTGOING = [
  { ...link("From", "machine", (row) => toMachine(row.machine)), kind: "short" },
  { title: "To", sort: "to", kind: "name", cell: (row) => row.to },
  state("State"),
  figure("Messages", "depth"),
  { ...figure("Oldest", "oldest_age"), cell: (row) => row.depth > 0 && duration(row.oldest_age) },
  words("Last error", (row) => row.reason),
  {
    title: "",
    kind: "two-buttons",
    cell: (row) =>
      html`<${Explain} name=${row.format_name} machine=${row.machine} /><${ActionButton}
          action=${pausing(row)}
        />`,
  },
];

function OutgoingList({ machine = "", isKnown = true }) {
  const { is_administrator } = useContext(Connection);
  const empty = !is_administrator
    ? "Only administrators see these."
    : isKnown
      ? "None is known to be in use."
      : "They are not known.";
  return html`<${List}
    list=${useList("outgoing", { machine })}
    name="Outgoing queues"
    columns=${OUTGOING}
    search="Search the outgoing queues"
    empty=${empty}
  />`;
}

export const Outgoing = () =>
  html`<h1>Outgoing queues</h1>
    <${Coverage} what="outgoing queues" /><${OutgoingList} />`;

const FAILURES = [
  figure("Messages", "count"),
  { title: "To", sort: "to", kind: "name", cell: (row) => row.to },
  {
    ...words("Reason", (row) => row.reason),
    sort: "state",
    cell: (row) =>
      html`${row.state && html`<${State} state=${row.state} /> `}<span title=${row.reason}
          >${row.reason}</span
        >`,
  },
  {
    title: "Kept in",
    sort: "name",
    kind: "name",
    cell: ({ name, group, queues }) =>
      queues > 1
        ? html`<${Link} to=${{ view: "failed", group }}>${counted(queues, "queue")}<//>`
        : html`<${Link} to=${{ view: "queue", name, group }}>${name}<//>`,
  },
  {
    title: "",
    kind: "four-buttons",
    cell: ({ name, group, machine, queues, gone }) =>
      group &&
      html`<${Mend}
        name=${queues > 1 ? undefined : name}
        only=${{ group }}
        machine=${machine}
        disabled=${gone}
      />`,
  },
];

export const Failures = ({ group = "" }) =>
  html`<h1>${group ? "One group, queue by queue" : "Dead letters and poison"}</h1>
    <${Coverage} what="dead letters" />
    <${List}
      list=${useList("failures", { group })}
      name="Groups"
      columns=${FAILURES}
      search="Search by reason or destination"
      empty="There are none on the machines that answered."
    />`;

const SERVERS = [
  { title: "Server", sort: "name", kind: "name", cell: (row) => row.name },
  state("State"),
  { ...figure("Delay", "delay"), cell: (row) => duration(row.delay) },
  figure("Held", "held"),
  { ...figure("Lag", "lag"), cell: (row) => duration(row.lag) },
  words("Details", (row) => row.reason || row.address),
];

export function Directory() {
  const [list, { directory_problem }] = [useList("servers"), useContext(Connection)];
  const empty =
    list.data?.mode === "workgroup"
      ? "This is a workgroup, which has no directory."
      : "They are not known.";
  return html`<h1>Directory servers</h1>
    <p class="notice bad">${directory_problem}</p>
    <${List}
      list=${list}
      name="Directory servers"
      columns=${SERVERS}
      search="Search the servers"
      empty=${empty}
    />`;
}
