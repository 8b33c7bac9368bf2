for (const sample of document.querySelectorAll(".sample")) {
  const stage = sample.querySelector(".stage");
  const crops = sample.querySelectorAll(".crop img");
  const handle = stage.querySelector("input");
  const move = () => stage.style.setProperty("--cut", handle.value + "%");
  handle.addEventListener("input", move);
  move();
  for (const choice of sample.querySelectorAll("select")) {
    const show = () => { stage.querySelector(choice.dataset.layer).src = crops[choice.selectedIndex].src; };
    choice.addEventListener("change", show);
    show();
  }
  sample.querySelector(".slider").hidden = false;
}
