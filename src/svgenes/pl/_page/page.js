"use strict";
// The table of genes. Users' text goes into the page through textContent only.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const ROWS_A_PAGE = 15;
const collator = new Intl.Collator("en", { numeric: true, sensitivity: "base" });
let table, rows, page, sorting, chosen, pixels;

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

async function showMap(row) {
  chosen = row;
  const map = data.maps[table.positions[row]];
  if (map) {
    pixels ??= new Uint16Array(await unpack(data.pixels));
    const levels = new Uint8Array(await unpack(map[2]));
    if (chosen !== row) return; // Another gene was clicked meanwhile.
    const canvas = document.querySelector("#gene-map canvas");
    [canvas.height, canvas.width] = data.shape;
    const image = new ImageData(canvas.width, canvas.height);
    // A pixel outside the tissue points past the last level.
    pixels.forEach((point, pixel) => image.data.set(data.colours[levels[point] ?? 0], 4 * pixel));
    canvas.getContext("2d").putImageData(image, 0, 0);
    [byId("low").textContent, byId("high").textContent] = map;
  }
  byId("gene-name").textContent = table.columns[0].values[row];
  byId("gene-picture").hidden = !map;
  byId("no-map").hidden = Boolean(map);
}

function format(value) {
  if (typeof value !== "number") return value ?? "";
  return value !== 0 && Math.abs(value) < 0.001 ? value.toExponential(1) : value.toLocaleString("en");
}

function button(text) {
  return Object.assign(document.createElement("button"), { textContent: text });
}

function drawRows() {
  const body = document.querySelector("#gene-table tbody");
  const first = page * ROWS_A_PAGE;
  const shown = rows.slice(first, first + ROWS_A_PAGE);
  body.replaceChildren();
  for (const row of shown) {
    const line = body.insertRow();
    line.insertCell().append(button(table.columns[0].values[row]));
    for (const column of table.columns.slice(1)) {
      const value = column.values[row];
      line.insertCell().textContent = value === 0 && column.title === "Adjusted p" ? "< 1e-300" : format(value);
    }
    line.classList.toggle("mapped", table.positions[row] in data.maps);
    line.classList.toggle("chosen", row === chosen);
    line.onclick = async () => {
      body.querySelector(".chosen")?.classList.remove("chosen");
      line.classList.add("chosen");
      await showMap(row);
      byId("gene-map").scrollIntoView({ block: "nearest" });
    };
  }
  const range = `${format(first + 1)} to ${format(first + shown.length)} of ${format(rows.length)}`;
  byId("position").textContent = rows.length ? range : "No gene matches.";
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + ROWS_A_PAGE >= rows.length;
}

function selectRows() {
  const names = table.columns[0].values.map((name) => name.toLowerCase());
  const query = byId("search").value.trim().toLowerCase();
  const words = names.includes(query) ? [query] : query.split(/[\s,;]+/).filter(Boolean);
  rows = [...names.keys()].filter((row) => !words.length || words.some((word) => names[row].includes(word)));
  if (sorting) {
    const values = table.columns[sorting.column].values;
    const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
    // Missing values come last in either direction.
    rows.sort((i, j) => {
      const [a, b] = [values[i], values[j]];
      return a === null || b === null ? (a === null) - (b === null) : sorting.sign * compare(a, b);
    });
  } else {
    rows.sort((i, j) => words.includes(names[j]) - words.includes(names[i]));
  }
  page = 0;
  if (rows.length && (chosen === null || words.length)) showMap(rows[0]);
  drawRows();
}

function openTable() {
  table = data.tables[byId("run").selectedIndex];
  sorting = chosen = null;
  const head = document.createElement("tr");
  table.columns.forEach(({ title }, column) => {
    const cell = head.appendChild(document.createElement("th"));
    cell.append(button(title));
    cell.onclick = () => {
      sorting = { column, sign: sorting?.column === column ? -sorting.sign : title === "Effect" ? -1 : 1 };
      for (const other of head.cells) other.removeAttribute("aria-sort");
      cell.setAttribute("aria-sort", sorting.sign > 0 ? "ascending" : "descending");
      selectRows();
    };
  });
  document.querySelector("#gene-table thead").replaceChildren(head);
  selectRows();
}

function turn(pages) {
  page += pages;
  drawRows();
}

byId("run").onchange = openTable;
byId("search").oninput = selectRows;
byId("previous").onclick = () => turn(-1);
byId("next").onclick = () => turn(1);
openTable();
