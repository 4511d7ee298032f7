# How model families write reasoning and tool calls. No entry is chosen by a model's name: a run takes those that read
# back what its chat template writes. formats.py describes the keys.

reasoning:
  think: {before: "<think>\n", after: "\n</think>\n\n"}  # Qwen, DeepSeek, GLM, Nemotron and most others
  thinking: {before: "<thinking>\n", after: "\n</thinking>\n\n"}
  exaone_deep: {before: "<thought>\n", after: "\n</thought>\n\n"}
  seed: {before: "<seed:think>", after: "</seed:think>"}
  mistral: {before: "[THINK]", after: "[/THINK]"}
  kimi_vl: {before: "◁think▷", after: "◁/think▷"}
  apertus: {before: "<|inner_prefix|>", after: "<|inner_suffix|>"}
  cohere:
    before: "<|START_THINKING|>"
    after: "<|END_THINKING|>"
    markup: '<\|(?:START|END)_RESPONSE\|>'
  gemma4:
    before: "<|channel>thought\n"
    after: "\n<channel|>"
    open: '<\|channel>(?:thought)?'
    markup: '<\|turn>model\n'
  gpt_oss:
    before: "<|channel|>analysis<|message|>"
    after: "<|end|>"
    # A message to one of its built-in tools, which no run offers, counts as reasoning.
    open: '(?:\A|(?<=assistant))<\|channel\|>(?:analysis|\w+ to=(?!functions\.)(?:[^<]|<\|constrain\|>){1,60})<\|message\|>'
    close: '<\|end\|>|(?=<\|channel\|>)'
    markup: '<\|start\|>assistant|<\|end\|>|<\|channel\|>(?:final.{0,40}?|commentary|analysis)<\|message\|>|<\|channel\|>\w*\Z'
    final: ['<\|channel\|>', '<\|channel\|>final.{0,40}?<\|message\|>']
  muse:
    before: " to=self<|message|>"
    after: "<|eom|>"
    open: ' ?to=self<\|message\|>'
    markup: '<\|start\|>assistant|<\|eom\|>| ?to=[\w.-]+<\|message\|>'
    final: ['to=self<\|message\|>', 'to=user<\|message\|>']
  inkling:
    before: "<|content_thinking|>"
    after: "<|end_message|>"
    open: '<\|content_thinking\|>'
    markup: '<\|(?:message_model|content_text|end_message)\|>'
    final: ['<\|content_thinking\|>', '<\|content_text\|>']

calls:
  hermes: {open: '<tool_call>', close: '</tool_call>', body: json_calls}
  qwen_xml:
    open: '<tool_call>\s*<function=(?P<name>[^>\s]+)>'
    close: '</function>\s*</tool_call>'
    body: tags
    tag: '<parameter=(?P<key>[^>\s]+)>\n?(?P<value>.*?)\n?</parameter>'
  llama3: {open: '\A\s*+(?:<\|python_tag\|>)?(?=\s*\{)', close: '\Z', body: bare_json_calls}
  glm:
    open: '<tool_call>\s*(?P<name>[\w.:/-]+)'
    close: '</tool_call>'
    body: tags
    tag: '<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>'
  gpt_oss:
    # The template puts the recipient before the channel, and the model after it.
    open: '(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^\s<]+)(?:[^<]|<\|channel\|>|<\|constrain\|>){0,60}<\|message\|>'
    close: '<\|call\|>|<\|end\|>|\Z'
    body: json_arguments
  gemma4: {open: '<\|tool_call>call:(?P<name>[^\s{]+)', close: '<tool_call\|>', body: gemma, quote: '<|"|>'}
  function_gemma:
    open: '<start_function_call>call:(?P<name>[^\s{]+)'
    close: '<end_function_call>'
    body: gemma
    quote: '<escape>'
  mistral:
    open: '\[TOOL_CALLS\](?P<name>[^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]'
    close: '(?=\[TOOL_CALLS\])|\Z'
    body: json_arguments
  mistral_list: {open: '\[TOOL_CALLS\]', close: '\Z', body: json_calls}
  deepseek_v3:
    open: '<｜tool▁call▁begin｜>function<｜tool▁sep｜>(?P<name>\S+)\s*```json'
    close: '```\s*<｜tool▁call▁end｜>'
    body: json_arguments
    markup: '<｜tool▁calls▁(?:begin|end)｜>'
  deepseek_v3_1:
    open: '<｜tool▁call▁begin｜>(?P<name>[^\s<]+)<｜tool▁sep｜>'
    close: '<｜tool▁call▁end｜>'
    body: json_arguments
    markup: '<｜tool▁calls▁(?:begin|end)｜>'
  deepseek_dsml:
    open: '<｜DSML｜ ?invoke name="(?P<name>[^"]+)">'
    close: '</｜DSML｜ ?invoke>'
    body: tags
    tag: '<｜DSML｜ ?parameter name="(?P<key>[^"]*)" string="(?P<string>true|false)">(?P<value>.*?)</｜DSML｜ ?parameter>'
    markup: '</?｜DSML｜ ?\w*calls>'
  invoke:  # MiniMax and Muse
    open: '<(?:\w+:)?invoke name="(?P<name>[^"]+)">'
    close: '</(?:\w+:)?invoke>'
    body: tags
    tag: '<(?:\w+:)?parameter name="(?P<key>[^"]*)">(?P<value>.*?)</(?:\w+:)?parameter>'
    markup: '</?(?:\w+:)?(?:function_calls|tool_call)>'
  seed:
    open: '<seed:tool_call>\s*<function=(?P<name>[^>\s]+)>'
    close: '</function>\s*</seed:tool_call>'
    body: tags
    tag: '<parameter=(?P<key>[^>\s]+)>(?P<value>.*?)</parameter>'
  inkling:
    open: '[\w.-]{0,100}<\|content_invoke_tool_json\|>'
    close: '<\|end_message\|>|\Z'
    body: json_calls
  cohere: {open: '<\|START_ACTION\|>', close: '<\|END_ACTION\|>', body: json_calls}
  kimi:
    open: '<\|tool_call_begin\|>\s*functions\.(?P<name>[^\s<]+):\d+\s*<\|tool_call_argument_begin\|>'
    close: '<\|tool_call_end\|>'
    body: json_arguments
    markup: '<\|tool_calls_section_(?:begin|end)\|>'
  apertus: {open: '<\|tools_prefix\|>', close: '<\|tools_suffix\|>|\Z', body: json_by_name}
  lfm: {open: '<\|tool_call_start\|>', close: '<\|tool_call_end\|>', body: python_calls}
  olmo: {open: '<function_calls>', close: '</function_calls>', body: python_calls}
  llama4: {open: '\A\s*+(?:<\|python_start\|>)?(?=\[)', close: '<\|python_end\|>|\Z', body: python_calls}

# These are read for every model, after its family's own format, since a prompt can teach them to any.
common_calls: [hermes, qwen_xml, llama3]

# Tokens at which a model stops after a call, though its files may not declare them.
call_end_tokens:
  ["<|call|>", "<|observation|>", "<|tool_response>", "<start_function_response>", "<|eom_id|>", "<|tools_suffix|>"]

# End tokens that begin the next message rather than close the model's.
next_turn_tokens: ["<|user|>", "<|observation|>", "<|tool_response>", "<start_function_response>"]
