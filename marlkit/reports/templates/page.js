"use strict";

const STEP_MS = 200;

// Pointing at a group brings its lines forward, and pressing it in the legend keeps them there.
for (const section of document.querySelectorAll("section")) {
  const marks = section.querySelectorAll("svg [data-series]");
  const light = (pointed) => {
    const pressed = section.querySelectorAll('[aria-pressed="true"]');
    const chosen = new Set([...pressed, pointed].filter(Boolean).map((each) => each.dataset.series));
    section.classList.toggle("choosing", chosen.size > 0);
    for (const mark of marks) mark.classList.toggle("lit", chosen.has(mark.dataset.series));
  };
  for (const handle of section.querySelectorAll(":is(tr, button)[data-series]")) {
    handle.onpointerenter = () => light(handle);
    handle.onpointerleave = () => light();
  }
  for (const button of section.querySelectorAll("[aria-pressed]")) {
    button.onclick = () => {
      button.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
      light();
    };
  }
}

for (const replay of document.querySelectorAll(".replay")) {
  const stills = [...replay.querySelectorAll("img")];
  const [button, slider, caption] = replay.querySelector(".controls").children;
  let timer = null;
  const show = (number) => {
    stills.forEach((still, each) => (still.hidden = each !== number));
    slider.value = number;
    caption.value = stills[number].alt;
  };
  const pause = () => {
    clearInterval(timer);
    timer = null;
    button.textContent = "Play";
  };
  const advance = () => {
    show((slider.valueAsNumber + 1) % stills.length);
    if (slider.value === slider.max) pause();
  };
  button.onclick = () => {
    if (timer !== null) return pause();
    timer = setInterval(advance, STEP_MS);
    button.textContent = "Pause";
  };
  slider.oninput = () => {
    pause();
    show(slider.valueAsNumber);
  };
  show(0);
}
