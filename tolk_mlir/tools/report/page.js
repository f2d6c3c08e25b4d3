// Text moves about only through textContent, so that it never becomes markup.
const ops = [...document.querySelectorAll(".op")];
const pane = document.getElementById("pane");
const drawing = document.getElementById("drawing");
const kernelsOf = (op) => op.dataset.kernels.split(" ");
const detailOf = (op) => op.querySelector("title").textContent;
let current = null;

function choose(op, kernel = kernelsOf(op)[0]) {
  current = op;
  for (const other of ops) {
    other.classList.toggle("picked", kernel !== "" && kernelsOf(other).includes(kernel));
    other.classList.toggle("current", other === op);
  }
  const code = document.getElementById(`kernel-${kernel}`)?.textContent ?? "";
  document.getElementById("chosen").textContent = `${detailOf(op)}\n\n${code}`;
}

function reveal(op) {
  const box = op.getBoundingClientRect();
  const frame = pane.getBoundingClientRect();
  pane.scrollBy(box.x + box.width / 2 - frame.x - frame.width / 2, box.y - frame.y - frame.height / 3);
}

document.addEventListener("click", ({ target }) => {
  const { pick, zoom } = target.dataset;
  const op = pick ? ops.find((each) => kernelsOf(each).includes(pick)) : target.closest(".op");
  if (op) choose(op, pick);
  if (op && pick) {
    pane.scrollIntoView({ block: "center" });
    reveal(op);
  }
  if (zoom) {
    const top = pane.scrollTop * zoom;
    drawing.setAttribute("width", drawing.getAttribute("width") * zoom);
    pane.scrollTo((pane.scrollWidth - pane.clientWidth) / 2, top);
  }
});

document.getElementById("find")?.addEventListener("keydown", ({ key, target }) => {
  const start = ops.indexOf(current) + 1;
  const wanted = target.value.toLowerCase();
  const op = [...ops.slice(start), ...ops.slice(0, start)].find((each) => detailOf(each).toLowerCase().includes(wanted));
  if (key === "Enter" && op) {
    choose(op);
    reveal(op);
  }
});

if (ops.length) {
  choose(ops.find((op) => op.dataset.kernels) ?? ops[0]);
  pane.scrollLeft = (pane.scrollWidth - pane.clientWidth) / 2;
}
