// Settings for htmx and Idiomorph, which keep the live part of a page up to date.

// An update leaves alone what the user has typed, ticked or opened, and the canvas of a chart.
Object.assign(Idiomorph.defaults.callbacks, {
  beforeAttributeUpdated: (name, element) =>
    !(["value", "checked", "selected", "open"].includes(name) && element.matches("input, textarea, option, details")),
  beforeNodeMorphed(shown, fresh) {
    if (!(shown.dataset?.chart && fresh.dataset?.chart)) return true;
    shown.dataset.chart = fresh.dataset.chart;
    return false;
  },
});

document.addEventListener("htmx:afterRequest", ({ detail: { xhr, elt } }) => {
  if (elt.id !== "poll") {
    if (xhr.status !== 200) elt.textContent = "This part could not be loaded. Reload the page to try again.";
  } else if ([401, 404].includes(xhr.status)) {
    location.assign(elt.getAttribute("hx-get"));
  } else {
    document.querySelector("#away").hidden = xhr.status === 200;
  }
});

// Too large a file is refused before it is sent, while the form is still filled in.
document.addEventListener("change", ({ target: input }) => {
  if (input.dataset.maxBytes) input.setCustomValidity(input.files[0]?.size > input.dataset.maxBytes ? "This file is too large." : "");
});
