const python = document.getElementById("python");

function light(button) {
  const lines = button.dataset.lines.split(" ").map((number) => python.children[number - 1]);
  for (const element of document.querySelectorAll(".lit")) element.classList.remove("lit");
  for (const element of [button, ...lines]) element.classList.add("lit");
  python.scrollTop = lines[0].offsetTop - python.clientHeight / 3;
  python.scrollIntoView({ block: "nearest" }); // on a phone it stands below the setting
}

for (const button of document.querySelectorAll("#json button")) button.addEventListener("click", () => light(button));
if (python) python.scrollTop = python.scrollHeight; // `build` is at the end
