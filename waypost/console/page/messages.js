// A queue's messages: page by page, searched on their own machine, and chosen for mending.

import { useRef, useState } from "preact/hooks";
import { changed } from "./address.js";
import { call, GENTLY, refreshAll, useLoaded } from "./api.js";
import { counted, moment, number, size } from "./format.js";
import { html } from "./html.js";
import { Mend } from "./mending.js";
import { Freshness, Link, State } from "./parts.js";
import { Step, Table } from "./table.js";

const ROWS = 50;
const FIELDS = { text: "Text", label: "Label", id: "Id", correlation_id: "Correlation id" };
const FIRST_PAGE = { after: "", before: "" };

/**
 * Asks for step after step until a page is full, the queue ends, or its user says stop.
 * A page that took several steps is a long search, and is repeated only after an action.
 */
function usePage(name, only, after, before) {
  const subject = JSON.stringify([name, only, after, before]);
  const [progress, setProgress] = useState(/** @type {any} */ (null));
  const stopped = useRef("");
  const backwards = Boolean(before);
  async function load(signal) {
    let page = {
      rows: [],
      isLong: false,
      scanned: 0,
      depth: 0,
      position: (before === "end" ? "" : before || after) || "0",
    };
    stopped.current = "";
    try {
      do {
        const asked = {
          name,
          only,
          position: page.position,
          backwards,
          count: ROWS - page.rows.length,
        };
        const step = await call("messages", asked, signal);
        const rows = backwards
          ? [...step.rows.reverse(), ...page.rows]
          : [...page.rows, ...step.rows];
        page = { ...page, ...step, rows, scanned: page.scanned + step.scanned };
        if (!page.position || rows.length === ROWS) return page;
        page.isLong = true;
        setProgress({ ...page, subject });
      } while (stopped.current !== subject);
      return { ...page, wasStopped: true };
    } finally {
      setProgress(null);
    }
  }
  const pause = (page, seconds) => (page.isLong ? Infinity : GENTLY(page, seconds));
  const result = useLoaded(subject, load, pause);
  const running = progress?.subject === subject ? progress : null;
  return { result, running, subject, stop: () => (stopped.current = subject) };
}

function Find({ by, q }) {
  function submit(event) {
    event.preventDefault();
    const address = changed({ ...Object.fromEntries(new FormData(event.target)), ...FIRST_PAGE });
    if (address === location.hash) refreshAll();
    else location.assign(address);
  }
  const fields = useRef({ by, q, form: /** @type {HTMLFormElement | null} */ (null) });
  // The form is its user's to fill, and follows the address only when that changes, as with Back.
  if (fields.current.form && (fields.current.by !== by || fields.current.q !== q)) {
    Object.assign(fields.current, { by, q });
    fields.current.form.by.value = by;
    fields.current.form.q.value = q;
  }
  return html`<form
    role="search"
    onSubmit=${submit}
    ref=${(form) => void (fields.current.form = form)}
  >
    <select name="by" aria-label="Find by">
      ${Object.entries(FIELDS).map(
        ([value, title]) => html`<option value=${value} selected=${value === by}>${title}</option>`,
      )}
    </select>
    <input
      name="q"
      type="search"
      aria-label="Find a message"
      placeholder="Find a message"
      defaultValue=${q}
    />
    <button>Find</button>
  </form>`;
}

function Pager({ page, after, before }) {
  const { rows = [], position = null } = page ?? {};
  const previous = before ? position : after && (rows[0]?.key ?? "end");
  const next = before ? before !== "end" && rows.at(-1)?.key : position;
  return html`<nav aria-label="Pages">
    <${Step} to=${(after || before) && FIRST_PAGE}>First<//>
    <${Step} to=${previous && { after: "", before: previous }}>Previous<//>
    <${Step} to=${next && { after: next, before: "" }}>Next<//>
    <${Step} to=${before !== "end" && { after: "", before: "end" }}>Last<//>
  </nav>`;
}

export function Messages({
  name,
  address: { by = "text", q = "", group = "", after = "", before = "" },
}) {
  const only = {
    ...(group && { group }),
    ...(q && by in FIELDS && (by.endsWith("id") ? { [by]: q.trim() } : { [`${by}_contains`]: q })),
  };
  const { result, running, subject, stop } = usePage(name, only, after, before);
  const page = running ?? result.data;
  const rows = page?.rows ?? [];
  const [choice, setChoice] = useState({ subject, keys: /** @type {string[]} */ ([]) });
  const ticked = choice.subject === subject ? choice.keys : [];
  const setTicked = (keys) => setChoice({ subject, keys });
  const chosen = rows.map((row) => row.key).filter((key) => ticked.includes(key));
  const tick = (keys, on) =>
    setTicked([...ticked.filter((key) => !keys.includes(key)), ...(on ? keys : [])]);
  const isFiltered = Object.keys(only).length > 0;
  // What is ticked goes on being meant when it has gone, or a click would take all the others.
  const hasChoice = ticked.length > 0;
  const scope = hasChoice
    ? `${number(chosen.length)} selected`
    : isFiltered
      ? "All that match"
      : "All messages";

  const box = (label, keys, checked) =>
    html`<input
      type="checkbox"
      aria-label=${label}
      checked=${checked}
      onChange=${(event) => tick(keys, event.target.checked)}
    />`;
  const columns = [
    {
      title: "",
      kind: "tick",
      cell: (row) => box(`Select ${row.label || row.id}`, [row.key], ticked.includes(row.key)),
    },
    {
      title: "Arrived",
      kind: "moment",
      cell: (row) =>
        html`<${Link} to=${{ view: "message", name, lookup_id: row.key }}
          >${moment(row.arrived_time)}<//
        >`,
    },
    { title: "Label", kind: "name", cell: (row) => row.label },
    /Letter\$$|;DEAD/i.test(name)
      ? { title: "To", kind: "name", cell: (row) => row.to }
      : { title: "State", kind: "figure", cell: (row) => html`<${State} state=${row.state} />` },
    { title: "Size", kind: "figure", cell: (row) => size(row.size) },
    { title: "Body", kind: "words", cell: (row) => html`<code>${row.preview}</code>` },
  ];
  const looked = page && `${number(page.scanned)} of ${counted(page.depth, "message")}`;
  const matches = `${number(rows.length)} found${page?.position ? " so far, and there may be more" : ""}.`;
  const isWhole = page && !page.position && !after && (!before || before === "end");
  return html`<div class="tools">
      <${Find} by=${by} q=${q} /><${Pager} page=${result.data} after=${after} before=${before} />
    </div>
    <div class="tools">
      <button onClick=${() => setTicked(hasChoice ? [] : rows.map((row) => row.key))} class="wide">
        ${hasChoice ? "Select none" : "Select page"}
      </button>
      <span class="scope">${scope}:</span>
      <${Mend}
        name=${name}
        machine=${page?.machine}
        only=${hasChoice ? { lookup_ids: chosen } : only}
        disabled=${!page || (hasChoice && !chosen.length)}
      />
    </div>
    <div class="count">
      ${running
        ? html`<p class="notice">
            <button onClick=${stop}>Stop</button>
            <progress aria-label="Search" value=${running.scanned} max=${running.depth} /> Looked at
            ${looked}.
          </p>`
        : html`<${Freshness} result=${result}>
            ${page?.wasStopped
              ? `Stopped after ${looked}. Next goes on from there.`
              : page && `It holds ${counted(page.depth, "message")}. ${isFiltered ? matches : ""}`}
            ${group &&
            html` Showing one group. <a href=${changed({ group: "", ...FIRST_PAGE })}>Show all</a>`}
          <//>`}
    </div>
    <${Table}
      key=${subject}
      name="Messages"
      columns=${columns}
      rows=${rows}
      empty=${!page || page.position
        ? ""
        : !isWhole
          ? "There are no more."
          : isFiltered
            ? "None matches."
            : "It is empty."}
    />`;
}
