// Only the browser can reach the clipboard.
function render({ model, el }) {
  const button = el.appendChild(document.createElement("button"));
  const code = el.appendChild(document.createElement("pre"));
  button.className = "jupyter-button";
  const show = () => {
    button.textContent = "Copy code";
    code.textContent = model.get("code");
  };
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(model.get("code"));
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code);
      button.textContent = "Selected: press Ctrl+C or ⌘C";
    }
  };
  model.on("change:code", show);
  show();
}

export default { render };
