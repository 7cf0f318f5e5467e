// The markup is that of an ipywidgets text field, so that it looks like the others.
function render({ model, el }) {
  el.classList.add("jupyter-widgets", "widget-inline-hbox", "widget-text");
  const label = el.appendChild(document.createElement("label"));
  const input = el.appendChild(document.createElement("input"));
  Object.assign(label, { className: "widget-label", textContent: "Spec" });
  Object.assign(input, { type: "text", placeholder: "data, None", ariaLabel: "Spec" });
  Object.assign(input, { className: "widget-input", spellcheck: false });
  label.onclick = () => input.focus();

  let isUnsent = false;
  const show = () => {
    const hasFocus = document.activeElement === input;
    input.disabled = model.get("disabled") && !hasFocus;
    if (isUnsent || input.value === model.get("value")) return;
    // Text that was selected, to be typed over, stays so when the new row's spec arrives.
    const isSelected = input.selectionEnd - input.selectionStart === input.value.length;
    input.value = model.get("value");
    if (hasFocus && isSelected) input.select();
  };
  const send = () => {
    if (isUnsent) model.send({ text: input.value });
    isUnsent = false;
  };
  input.oninput = () => (isUnsent = true);
  input.onkeydown = ({ key, isComposing }) => void (key === "Enter" && !isComposing && send());
  input.onblur = send;
  model.on("change:value", show);
  model.on("change:disabled", show);
  // anywidget drops the listener by which a view follows its widget's classes.
  model.on("change:_dom_classes", () => {
    el.classList.toggle("jv-rejected", model.get("_dom_classes").includes("jv-rejected"));
  });
  show();
}

export default { render };
