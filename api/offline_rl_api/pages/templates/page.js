// Redraws the part of the page that changes, for as long as a job on it is active.
async function refresh() {
  const live = document.querySelector("#live[data-active]");
  if (!live) return;
  try {
    const response = await fetch(location.href, { headers: { accept: "text/html" } });
    if (response.redirected) return location.reload();
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("#live");
    if (fresh && !live.contains(getSelection().isCollapsed ? null : getSelection().anchorNode)) {
      for (const box of live.querySelectorAll("input:checked")) {
        fresh.querySelector(`input[value="${box.value}"]`)?.setAttribute("checked", "");
      }
      for (const details of live.querySelectorAll("details[id]")) {
        fresh.querySelector(`#${details.id}`)?.toggleAttribute("open", details.open);
      }
      live.replaceWith(fresh);
    }
  } catch {
    // The server may be restarting.
  }
  setTimeout(refresh, 1000);
}
setTimeout(refresh, 1000);

// A report is as tall as its content, so that the page scrolls as one.
document.addEventListener("load", ({ target: frame }) => {
  if (frame.tagName !== "IFRAME" || !frame.contentDocument) return;
  const body = frame.contentDocument.body;
  new ResizeObserver(() => (frame.style.height = `${body.scrollHeight + 2}px`)).observe(body);
  document.querySelector(".drawing")?.remove();
}, true);

// Too large a file is refused before it is sent, while the form is still filled in.
document.addEventListener("change", ({ target: input }) => {
  if (input.dataset.maxBytes) input.setCustomValidity(input.files[0]?.size > input.dataset.maxBytes ? "This file is too large." : "");
});
