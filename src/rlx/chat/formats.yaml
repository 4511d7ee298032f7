# How model families write reasoning and tool calls. No entry is chosen by a model's name: a run takes those that read
# back what its chat template writes. formats.py describes the keys.

reasoning:
  think: {prefix: "<think>\n", suffix: "\n</think>\n\n"}  # Qwen, DeepSeek, GLM, Nemotron and most others
  thinking: {prefix: "<thinking>\n", suffix: "\n</thinking>\n\n"}
  exaone_deep: {prefix: "<thought>\n", suffix: "\n</thought>\n\n"}
  seed: {prefix: "<seed:think>", suffix: "</seed:think>"}
  mistral: {prefix: "[THINK]", suffix: "[/THINK]"}
  kimi_vl: {prefix: "◁think▷", suffix: "◁/think▷"}
  apertus: {prefix: "<|inner_prefix|>", suffix: "<|inner_suffix|>"}
  cohere:
    prefix: "<|START_THINKING|>"
    suffix: "<|END_THINKING|>"
    markup: '<\|(?:START|END)_RESPONSE\|>'
  gemma4:
    prefix: "<|channel>thought\n"
    suffix: "\n<channel|>"
    start_pattern: '<\|channel>(?:thought)?'
    markup: '<\|turn>model\n'
  gpt_oss:
    prefix: "<|channel|>analysis<|message|>"
    suffix: "<|end|>"
    # A message to one of its built-in tools, which no run offers, counts as reasoning.
    start_pattern: '(?:\A|(?<=assistant))<\|channel\|>(?:analysis|\w+ to=(?!functions\.)(?:[^<]|<\|constrain\|>){1,60})<\|message\|>'
    end_pattern: '<\|end\|>|(?=<\|channel\|>)'
    markup: '<\|start\|>assistant|<\|end\|>|<\|channel\|>(?:final.{0,40}?|commentary|analysis)<\|message\|>|<\|channel\|>\w*\Z'
    channel_patterns: ['<\|channel\|>', '<\|channel\|>final.{0,40}?<\|message\|>']
  muse:
    prefix: " to=self<|message|>"
    suffix: "<|eom|>"
    start_pattern: ' ?to=self<\|message\|>'
    markup: '<\|start\|>assistant|<\|eom\|>| ?to=[\w.-]+<\|message\|>'
    channel_patterns: ['to=self<\|message\|>', 'to=user<\|message\|>']
  inkling:
    prefix: "<|content_thinking|>"
    suffix: "<|end_message|>"
    start_pattern: '<\|content_thinking\|>'
    markup: '<\|(?:message_model|content_text|end_message)\|>'
    channel_patterns: ['<\|content_thinking\|>', '<\|content_text\|>']

calls:
  hermes: {open: '<tool_call>', close: '</tool_call>', body_reader: json_calls}
  qwen_xml:
    open: '<tool_call>\s*<function=(?P<name>[^>\s]+)>'
    close: '</function>\s*</tool_call>'
    body_reader: tags
    tag: '<parameter=(?P<key>[^>\s]+)>\n?(?P<value>.*?)\n?</parameter>'
  llama3: {open: '\A\s*+(?:<\|python_tag\|>)?(?=\s*\{)', close: '\Z', body_reader: bare_json_calls}
  glm:
    open: '<tool_call>\s*(?P<name>[\w.:/-]+)'
    close: '</tool_call>'
    body_reader: tags
    tag: '<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>'
  gpt_oss:
    # The template puts the recipient before the channel, and the model after it.
    open: '(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^\s<]+)(?:[^<]|<\|channel\|>|<\|constrain\|>){0,60}<\|message\|>'
    close: '<\|call\|>|<\|end\|>|\Z'
    body_reader: json_arguments
  gemma4: {open: '<\|tool_call>call:(?P<name>[^\s{]+)', close: '<tool_call\|>', body_reader: gemma, quote: '<|"|>'}
  function_gemma:
    open: '<start_function_call>call:(?P<name>[^\s{]+)'
    close: '<end_function_call>'
    body_reader: gemma
    quote: '<escape>'
  mistral:
    open: '\[TOOL_CALLS\](?P<name>[^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]'
    close: '(?=\[TOOL_CALLS\])|\Z'
    body_reader: json_arguments
  mistral_list: {open: '\[TOOL_CALLS\]', close: '\Z', body_reader: json_calls}
  deepseek_v3:
    open: '<｜tool▁call▁begin｜>function<｜tool▁sep｜>(?P<name>\S+)\s*```json'
    close: '```\s*<｜tool▁call▁end｜>'
    body_reader: json_arguments
    markup: '<｜tool▁calls▁(?:begin|end)｜>'
  deepseek_v3_1:
    open: '<｜tool▁call▁begin｜>(?P<name>[^\s<]+)<｜tool▁sep｜>'
    close: '<｜tool▁call▁end｜>'
    body_reader: json_arguments
    markup: '<｜tool▁calls▁(?:begin|end)｜>'
  deepseek_dsml:
    open: '<｜DSML｜ ?invoke name="(?P<name>[^"]+)">'
    close: '</｜DSML｜ ?invoke>'
    body_reader: tags
    tag: '<｜DSML｜ ?parameter name="(?P<key>[^"]*)" string="(?P<string>true|false)">(?P<value>.*?)</｜DSML｜ ?parameter>'
    markup: '</?｜DSML｜ ?\w*calls>'
  invoke:  # MiniMax and Muse
    open: '<(?:\w+:)?invoke name="(?P<name>[^"]+)">'
    close: '</(?:\w+:)?invoke>'
    body_reader: tags
    tag: '<(?:\w+:)?parameter name="(?P<key>[^"]*)">(?P<value>.*?)</(?:\w+:)?parameter>'
    markup: '</?(?:\w+:)?(?:function_calls|tool_call)>'
  seed:
    open: '<seed:tool_call>\s*<function=(?P<name>[^>\s]+)>'
    close: '</function>\s*</seed:tool_call>'
    body_reader: tags
    tag: '<parameter=(?P<key>[^>\s]+)>(?P<value>.*?)</parameter>'
  inkling:
    open: '[\w.-]{0,100}<\|content_invoke_tool_json\|>'
    close: '<\|end_message\|>|\Z'
    body_reader: json_calls
  cohere: {open: '<\|START_ACTION\|>', close: '<\|END_ACTION\|>', body_reader: json_calls}
  kimi:
    open: '<\|tool_call_begin\|>\s*functions\.(?P<name>[^\s<]+):\d+\s*<\|tool_call_argument_begin\|>'
    close: '<\|tool_call_end\|>'
    body_reader: json_arguments
    markup: '<\|tool_calls_section_(?:begin|end)\|>'
  apertus: {open: '<\|tools_prefix\|>', close: '<\|tools_suffix\|>|\Z', body_reader: json_by_name}
  lfm: {open: '<\|tool_call_start\|>', close: '<\|tool_call_end\|>', body_reader: python_calls}
  olmo: {open: '<function_calls>', close: '</function_calls>', body_reader: python_calls}
  llama4: {open: '\A\s*+(?:<\|python_start\|>)?(?=\[)', close: '<\|python_end\|>|\Z', body_reader: python_calls}

# These are read for every model, after its family's own format, since a prompt can teach them to any.
common_calls: [hermes, qwen_xml, llama3]

# Tokens at which a model stops after a call, though its files may not declare them.
call_end_tokens:
  ["<|call|>", "<|observation|>", "<|tool_response>", "<start_function_response>", "<|eom_id|>", "<|tools_suffix|>"]

# End tokens that begin the next message rather than close the model's.
next_turn_tokens: ["<|user|>", "<|observation|>", "<|tool_response>", "<start_function_response>"]
